// The passes that take a kernel from tiles to threads. Each rewrites one function, and reports
// what it cannot do as a diagnostic.
#pragma once

#include <array>

#include "compiler/cuda/tile/dialect.h"

namespace attnc::tile {

/// Gives every tile an encoding: shared memory for what is loaded, and registers for the rest.
mlir::LogicalResult assign_layouts(LLVM::LLVMFuncOp kernel);

/// Turns each run of loads into copies to swizzled shared memory, and a wait for them.
mlir::LogicalResult allocate_shared(LLVM::LLVMFuncOp kernel);

/// In loops that ask for several stages, starts each iteration's copies that many early.
mlir::LogicalResult pipeline(LLVM::LLVMFuncOp kernel);

/// Replaces tiles by each thread's part of them, and their operations by `mma.sync`, `ldmatrix`
/// and `cp.async`. Only this pass and the layouts know those, so `wgmma` would be a sibling.
mlir::LogicalResult lower_to_threads(LLVM::LLVMFuncOp kernel);

struct Step {
  llvm::StringLiteral name;
  mlir::LogicalResult (*run)(LLVM::LLVMFuncOp);
};

inline constexpr std::array<Step, 4> kSteps = {{{"tile-assign-layouts", assign_layouts},
                                                {"tile-allocate-shared", allocate_shared},
                                                {"tile-pipeline", pipeline},
                                                {"tile-lower-to-threads", lower_to_threads}}};

}  // namespace attnc::tile
