// Builds a CUDA kernel from stages of a Halide pipeline, which meet in a block's shared memory.
//
// Halide's own GPU lowering gives each stage that feeds a loop a kernel to itself, and needs its
// runtime to launch them. So stages are cut as for the CPU, and only its PTX back end is used.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "compiler/cuda/common/kernels.h"
#include "compiler/cuda/common/values.h"
#include "compiler/lower/cutter.h"
#include "dsl/algorithm/attention.h"

namespace attnc::compiler::cuda {

class BlockBuilder {
 public:
  BlockBuilder(size_t argument_bytes, int threads);

  Values& values() { return values_; }

  /// Allocates an array in shared memory. Rows are aligned to 16 bytes and start in different
  /// banks.
  Memory shared(int columns, int rows, Halide::Type type = Halide::Float(32));
  Memory shared(int count, Halide::Type type = Halide::Float(32));
  /// Reuses the memory of `other` with another shape. `other` must be the latest allocation.
  Memory shared_with(const Memory& other, int columns, int rows);
  static Expr at(const Memory& memory, const Expr& column, const Expr& row = 0);

  /// Schedules `f` in tiles, which threads take in turn. The tiles must divide its region.
  Func spread(Func f, int columns = 1, int rows = 1) const;
  /// Schedules `f` element by element, with adjacent threads along its second index.
  Func spread_down(Func f) const;
  /// Schedules a product in tiles, and keeps each thread's tile of `sum` in registers.
  Func spread_product(const Func& f, dsl::Reduction sum, int columns, int rows) const;

  void given(const Func& f, const Func& source) { cutter_.given(f, source); }
  /// Stores `f` from 0 to `extents`, and later stages read it from `destination`. One of the
  /// `spread` functions must have scheduled `f`.
  void compute(const Func& f, const Memory& destination, const std::vector<Expr>& extents);
  /// Stores a function of one or two indices, element by element.
  template <class Definition>
  void fill(const Memory& destination, const std::vector<Expr>& extents, Definition define) {
    compute(spread(func_of(define)), destination, extents);
  }

  /// Computes a value here, and names it for the rest of the enclosing body.
  Expr let(const Expr& value);

  void barrier();
  /// Stores a value in global memory.
  void store(const Expr& address, const Expr& value);
  /// Narrows a value to `type`, a floating abi::Type at run time, and stores it in global memory.
  void store_as(const Expr& type, const Expr& address, const Expr& value);

  /// Replaces a value in global memory by `join(old, value)`, atomically.
  void update(const Expr& address, const Expr& value,
              const std::function<Expr(const Expr&, const Expr&)>& join);

  // If a body has a barrier, its condition or bounds must be the same in every thread.
  void when(const Expr& condition, const std::function<void()>& body);
  void loop(const Expr& index, const Expr& begin, const Expr& end, const Expr& step,
            const std::function<void()>& body);
  /// Runs `body` for each index from 0 to `count` - 1, with the indices dealt out among the
  /// threads.
  void share(const Expr& count, const std::function<void(const Expr&)>& body);
  /// Likewise runs `body(x, i)` for each column of each row.
  void share(const Expr& columns, const Expr& rows,
             const std::function<void(const Expr&, const Expr&)>& body);

  /// A term may load only if it is `wanted`, and is otherwise left out.
  using Term = std::function<Expr(const Expr& n, const Expr& wanted)>;
  /// Gives every thread the sum of `term` for each n below `count`, in a fixed order.
  Expr sum_over(const Expr& count, const Term& term);
  Expr any_of(const Expr& count, const Term& holds);

  Compiled finish(const Symbol& symbol, int rows = 0, int columns = 0) const;

 private:
  Memory place(int offset, int count, std::vector<Expr> strides, Halide::Type type);
  Func deal(Func f, const Halide::Var& tiles) const;
  Halide::Internal::Stmt joined(const std::vector<Halide::Internal::Stmt>& statements) const;
  Halide::Internal::Stmt record(const std::function<void()>& body);

  int threads_;
  Values values_;
  Cutter cutter_;
  // Halide addresses shared memory from 0, but sm_90 and later reserve the first 1024 bytes.
  // Skipping those bytes works on every GPU.
  int shared_bytes_ = 1024;
  std::map<std::string, int> offsets_;
  std::vector<Halide::Internal::Stmt> body_;
  Halide::Internal::Stmt no_body_ = Halide::Internal::Evaluate::make(0);
};

}  // namespace attnc::compiler::cuda
