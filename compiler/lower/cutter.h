// Cuts stages out of a Halide pipeline.
//
// A stage is told which Funcs are already in memory (`given`) and which it stores. What lies
// between is lowered by Halide under the Funcs' schedule, to a statement on plain pointers that
// needs neither halide_buffer_t nor Halide's runtime.
#pragma once

#include <Halide.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/lower/relocate.h"

namespace attnc::compiler {

using Halide::Expr;
using Halide::Func;
using Halide::Region;

/// An array that a kernel reads or writes. Its first index has a stride of 1.
struct Memory {
  Func read;
  std::vector<Expr> strides;  ///< The strides of the other indices.
  Location location;

  operator Func() const { return read; }  // NOLINT(google-explicit-constructor)
};

class Cutter {
 public:
  explicit Cutter(const Halide::Target& target) : target_(target) {}

  Memory declare(Halide::Type type, std::vector<Expr> strides, Location where);

  /// From here on, `f` is read from `source` instead of being computed.
  void given(const Func& f, const Func& source) { givens_[f.name()] = source; }

  /// Returns a stage that stores a non-empty region of `f`. Later stages read `f` from
  /// `destination`. `scalars` lists the parameters that the stage may use.
  Halide::Internal::Stmt cut(const Func& f, const Memory& destination, const Region& region,
                             std::vector<Halide::Argument> scalars);

  /// Points the accesses of a stage at the memory that was declared.
  Halide::Internal::Stmt relocated(const Halide::Internal::Stmt& stage) const {
    return relocate(stage, layout_);
  }

 private:
  void fix_dimension(Halide::Parameter buffer, int d, const Expr& min, const Expr& stride);
  void substitute_givens(Halide::Internal::Function f) const;

  Halide::Target target_;
  std::vector<Halide::Argument> buffers_;
  Layout layout_;
  std::map<std::string, Func> givens_;
};

/// Returns the target for code that is linked without Halide's runtime.
Halide::Target bare_target(std::string_view architecture);

}  // namespace attnc::compiler
