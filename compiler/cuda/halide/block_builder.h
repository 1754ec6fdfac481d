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

  /// An array in shared memory. Its rows begin on 16 bytes, in different banks.
  Memory shared(int columns, int rows, Halide::Type type = Halide::Float(32));
  Memory shared(int count, Halide::Type type = Halide::Float(32));
  /// Another shape for the memory of `other`, which must have been the last that was asked for.
  Memory shared_with(const Memory& other, int columns, int rows);
  static Expr at(const Memory& memory, const Expr& column, const Expr& row = 0);

  /// Schedules `f` in tiles, which threads take in turn. The tiles must divide its region.
  Func spread(Func f, int columns = 1, int rows = 1) const;
  /// Likewise element by element, with neighbouring threads along the second index.
  Func spread_down(Func f) const;
  /// In tiles, with each thread's tile of `sum` in its registers.
  Func spread_product(const Func& f, dsl::Reduction sum, int columns, int rows) const;

  void given(const Func& f, const Func& source) { cutter_.given(f, source); }
  /// Stores `f` from 0 to `extents`. It is then given. `f` must have been spread.
  void compute(const Func& f, const Memory& destination, const std::vector<Expr>& extents);
  /// Stores a function of one or two indices, element by element.
  template <class Definition>
  void fill(const Memory& destination, const std::vector<Expr>& extents, Definition define) {
    compute(spread(func_of(define)), destination, extents);
  }

  void barrier();
  /// To global memory.
  void store(const Expr& address, const Expr& value);
  /// Likewise, narrowed to the floating abi::Type `type`.
  void store_as(const Expr& type, const Expr& address, const Expr& value);

  // Control flow. A body with a barrier needs bounds that all threads share.
  void when(const Expr& condition, const std::function<void()>& body);
  void loop(const Expr& index, const Expr& begin, const Expr& end, int step,
            const std::function<void()>& body);
  /// Threads take the indices from 0 to `count` in turn.
  void share(const Expr& count, const std::function<void(const Expr&)>& body);

  Compiled finish(const Symbol& symbol, int rows = 0, int columns = 0) const;

 private:
  Memory place(int offset, int count, std::vector<Expr> strides, Halide::Type type);
  Func deal(Func f, const Halide::Var& tiles) const;
  Halide::Internal::Stmt record(const std::function<void()>& body);

  int threads_;
  Values values_;
  Cutter cutter_;
  // Halide counts from address 0, but from sm_90 on a block's own memory begins at 1024. Leaving
  // that much unused suits both.
  int shared_bytes_ = 1024;
  std::map<std::string, int> offsets_;
  std::vector<Halide::Internal::Stmt> body_;
};

}  // namespace attnc::compiler::cuda
