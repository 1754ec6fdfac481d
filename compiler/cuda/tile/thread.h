// One thread's share of a tile, and the instructions that move it.
#pragma once

#include <functional>

#include "compiler/cuda/tile/dialect.h"

namespace attnc::tile {

/// A thread's elements of a tile in registers.
class Fragment {
 public:
  /// Makes a fragment of null values, in the shape of one thread's part of `tile`.
  explicit Fragment(Value tile);

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  /// A fragment with one column is broadcast to every `c`.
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
  int rows() const { return static_cast<int>(type.getDimSize(0)); }
  int columns() const { return static_cast<int>(type.getDimSize(1)); }

  mlir::RankedTensorType type;
  Value offset;  ///< In bytes.
};

/// Gives the address of a row, and whether it exists.
using RowLocator = std::function<std::pair<Value, Value>(Value row)>;

class Thread {
 public:
  /// The builder's insertion point must dominate every later use of this object.
  Thread(Builder& b, int warps, Value shared_memory);

  /// Returns a copy that reads the thread's index again, so that LLVM cannot hoist what depends on
  /// it. Otherwise the indices of every rare branch would hold registers for the whole loop.
  Thread afresh() const;

  /// These map a fragment's row or column to the whole tile's.
  Value row(const Fragment& fragment, int r);
  Value column(const Fragment& fragment, int c);

  void copy(const SharedTile& to, const RowLocator& locate);
  /// Does the same in a loop, which takes more time and less code.
  void copy_in_loop(const SharedTile& to, const RowLocator& locate);
  void store(const Fragment& fragment, const RowLocator& locate);

  /// Returns `value` from the lane whose index is this lane's XOR `mask`.
  Value exchange(Value value, int mask);

  /// Returns the four registers of the 16 x 16 block (m, k) of a left factor.
  std::array<Value, 4> left_factor(const Fragment& left, int m, int k);

  /// Returns the address of chunk `first_chunk + chunk` in row `first_row + row`. `first_row` must
  /// be a multiple of 8.
  Value address(const SharedTile& tile, int first_row, Value row, int first_chunk, Value chunk);

  Value index() const { return index_; }
  Value warp() { return digit(index_, kLanes, warps_); }

  Value add(Value a, Value b) { return b_.createOrFold<arith::AddIOp>(a, b); }
  Value add(Value a, int n) { return add(a, constant(b_, n)); }
  Value times(Value a, int n) { return b_.createOrFold<arith::MulIOp>(a, constant(b_, n)); }
  /// Returns `a / divisor % modulus`.
  Value digit(Value a, int divisor, int modulus);
  Value pair(Value low, Value high);

 private:
  void copy_row(const SharedTile& to, const RowLocator& locate, int first_row, Value row);

  Builder& b_;
  int warps_;
  Value shared_memory_, index_;
};

}  // namespace attnc::tile
