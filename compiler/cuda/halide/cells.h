// Sums to which any block may add, and whose bits are the same in any order. See abi::cuda::Cell.
#pragma once

#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {

/// A tile of values, and the address of each one's cell.
struct Terms {
  Memory values, cells;
  int columns, rows;
};

/// Adds the terms if `is_adding`, and otherwise only lets each cell see how large they are.
void add_to_cells(BlockBuilder& b, const Terms& terms, const Expr& is_adding,
                  const Expr& precision);

}  // namespace attnc::compiler::cuda
