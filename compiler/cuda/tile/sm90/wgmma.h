// A warp group's asynchronous product. It is inline PTX, because MLIR's `wgmma` takes no left
// factor from registers.
#pragma once

#include "compiler/cuda/tile/thread.h"

namespace attnc::tile::sm90 {

/// One factor, as each step of 16 along the sum's depth reads it.
struct Factor {
  /// A tile that is stored with the depth along its rows, or across them. `address` is an i32.
  static Factor in_shared(Builder& b, Value tile, Value address, bool depth_along_rows);

  llvm::SmallVector<Value> operands;  ///< Four registers for each step, or else one descriptor.
  llvm::SmallVector<int> offsets;     ///< What each step adds to the descriptor.
  bool is_transposed = false;
};

/// Starts `sum += left * right`, after which only `await_product` may use the sum.
void start_product(Builder& b, Fragment& sum, const Factor& left, const Factor& right,
                   mlir::Type element);

/// Waits until only `pending` later products are in flight.
void await_product(Builder& b, Fragment& sum, const Factor& left, int pending);

}  // namespace attnc::tile::sm90
