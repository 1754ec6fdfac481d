// Spreads the prefetches of an abi::Lookahead evenly through a kernel's arithmetic.
//
// Halide's own directive prefetches what a loop will read, in the order that it will read it.
// Memory is much faster read in the order of its addresses, and what is wanted next is usually the
// input of another kernel.
#pragma once

#include <Halide.h>

#include <string>

namespace attnc::compiler::cpu {

struct Prefetcher {
  /// Makes each iteration of the loop over `loop` count as `work`, and prefetch what is then due.
  /// An edge's stage may have no such loop, since Halide removes one that runs at most once.
  Halide::Internal::Stmt pace(const Halide::Internal::Stmt& stmt, const std::string& loop,
                              int work);

  /// Declares the counters that paced loops share.
  Halide::Internal::Stmt around(const Halide::Internal::Stmt& body) const;

  std::string chunks;  ///< The variable that points to the table.
  Halide::Expr stride, shift, first, count;
  Halide::Expr total_work;
  int streams;
  bool has_paced = false;
};

}  // namespace attnc::compiler::cpu
