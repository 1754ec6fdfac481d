// One thread's share of a tile, and the instructions that move and multiply it.
#pragma once

#include <functional>

#include "compiler/cuda/tile/dialect.h"

namespace attnc::tile::sm80 {

/// A thread's elements of a tile in registers.
class Fragment {
 public:
  /// Null values, in the shape that `tile` has for one thread.
  explicit Fragment(Value tile);

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  /// A single column stands for all.
  Value& at(int r, int c) { return values_[index(r, c)]; }
  Value at(int r, int c) const { return values_[index(r, c)]; }
  llvm::MutableArrayRef<Value> values() { return values_; }

 private:
  int index(int r, int c) const { return (r * columns_) + (columns_ == 1 ? 0 : c); }

  int rows_, columns_;
  llvm::SmallVector<Value> values_;
};

/// A tile in shared memory.
struct SharedTile {
  Value tile;    ///< For its type.
  Value offset;  ///< In bytes.
};

/// Gives the address of a row, and whether it exists.
using RowLocator = std::function<std::pair<Value, Value>(Value row)>;

class Thread {
 public:
  /// What it computes here must dominate all that it is later asked for.
  Thread(Builder& b, int warps, Value shared_memory);

  /// This thread again, but such that what follows from its number is computed here. Hoisted out
  /// of a loop, the rows and columns of every rare branch would each hold a register throughout.
  Thread afresh() const;

  /// Where in the whole tile a fragment's row or column is.
  Value row(const Fragment& fragment, int r);
  Value column(const Fragment& fragment, int c);

  void copy(const SharedTile& to, const RowLocator& locate);
  void store(const Fragment& fragment, const RowLocator& locate);

  /// Adds a product to `sum`. The left factor is a Fragment or a SharedTile.
  template <class Left>
  void multiply(Fragment& sum, const Left& left, const SharedTile& right, bool transposed);

  /// The value of the lane whose number differs in the bits of `mask`.
  Value exchange(Value value, int mask);

 private:
  using Registers = std::array<Value, 4>;

  Value add(Value a, Value b) { return b_.createOrFold<arith::AddIOp>(a, b); }
  Value add(Value a, int n) { return add(a, constant(b_, n)); }
  Value times(Value a, int n) { return b_.createOrFold<arith::MulIOp>(a, constant(b_, n)); }
  /// `a / divisor % modulus`.
  Value digit(Value a, int divisor, int modulus);
  Value pair(Value low, Value high);
  void when(Value condition, llvm::function_ref<void()> body);

  /// Of chunk `first_chunk + chunk` in row `first_row + row`, where `first_row` is a multiple of 8.
  Value address(const SharedTile& tile, int first_row, Value row, int first_chunk, Value chunk);
  Registers load_matrices(Value address, bool transposed);
  Registers left_factor(const Fragment& left, const Fragment& sum, int m, int k);
  Registers left_factor(const SharedTile& left, const Fragment& sum, int m, int k);
  Registers right_factor(const SharedTile& right, bool transposed, int n, int k);
  void mma(Fragment& sum, int m, int n, const Registers& left, mlir::ValueRange right, bool half);

  Builder& b_;
  int warps_;
  Value shared_memory_, index_;
};

}  // namespace attnc::tile::sm80
