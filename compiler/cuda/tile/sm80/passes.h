// Lowers tiles to threads with Ampere's instructions: `mma.sync`, `ldmatrix` and `cp.async`.
#pragma once

#include <array>

#include "compiler/cuda/tile/passes.h"

namespace attnc::tile::sm80 {

/// Gives every tile an encoding: shared memory for what is loaded, and registers for the rest.
mlir::LogicalResult assign_layouts(LLVM::LLVMFuncOp kernel);

/// Turns each run of loads into copies to swizzled shared memory, and a wait for them.
mlir::LogicalResult allocate_shared(LLVM::LLVMFuncOp kernel);

/// Replaces each tile by one thread's fragment of it, and each operation by instructions.
mlir::LogicalResult lower_to_threads(LLVM::LLVMFuncOp kernel);

inline constexpr std::array<Step, 4> kSteps = {{{"tile-assign-layouts", assign_layouts},
                                                {"tile-allocate-shared", allocate_shared},
                                                {"tile-pipeline", pipeline},
                                                {"tile-lower-to-threads", lower_to_threads}}};

}  // namespace attnc::tile::sm80
