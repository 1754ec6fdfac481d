// Lowers tiles to threads with Ampere's instructions: `mma.sync`, `ldmatrix` and `cp.async`.
#pragma once

#include <array>

#include "compiler/cuda/tile/passes.h"

namespace attnc::tile::sm80 {

/// Puts what is loaded in shared memory, swizzled for `ldmatrix`.
mlir::LogicalResult allocate_swizzled(LLVM::LLVMFuncOp kernel);

/// Replaces each tile by one thread's fragment of it, and each operation by instructions.
mlir::LogicalResult lower_to_threads(LLVM::LLVMFuncOp kernel);

inline constexpr std::array<Step, 4> kSteps = {{{"tile-assign-layouts", assign_layouts},
                                                {"tile-allocate-shared", allocate_swizzled},
                                                {"tile-pipeline", pipeline},
                                                {"tile-lower-to-threads", lower_to_threads}}};

}  // namespace attnc::tile::sm80
