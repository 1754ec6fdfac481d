// What the GPU families' lowerings have in common. Each family lists its passes in its own folder.
#pragma once

#include "compiler/cuda/tile/dialect.h"

namespace attnc::tile {

/// A pass that rewrites one kernel, and reports what it cannot do as a diagnostic.
struct Step {
  llvm::StringLiteral name;
  mlir::LogicalResult (*run)(LLVM::LLVMFuncOp);
};

/// In each loop that asks for n stages, starts an iteration's copies n - 1 iterations early.
mlir::LogicalResult pipeline(LLVM::LLVMFuncOp kernel);

}  // namespace attnc::tile
