// What the GPU families' lowerings have in common. Each family lists its passes in its own folder.
#pragma once

#include "compiler/cuda/tile/dialect.h"

namespace attnc::tile {

/// A pass that rewrites one kernel, and reports what it cannot do as a diagnostic.
struct Step {
  llvm::StringLiteral name;
  mlir::LogicalResult (*run)(LLVM::LLVMFuncOp);
};

/// Gives every tile an encoding: shared memory for what is loaded, and registers for the rest.
mlir::LogicalResult assign_layouts(LLVM::LLVMFuncOp kernel);

/// Turns each run of loads into copies to shared memory, and a wait for them.
void allocate_shared(LLVM::LLVMFuncOp kernel, llvm::function_ref<SharedAttr(Value)> layout_for);

/// In each loop that asks for n stages, starts an iteration's copies n - 1 iterations early.
mlir::LogicalResult pipeline(LLVM::LLVMFuncOp kernel);

}  // namespace attnc::tile
