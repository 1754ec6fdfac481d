// LLVM's optimiser and its NVPTX back end.
#pragma once

#include <string>

#include "compiler/cuda/common/instruction_set.h"

namespace llvm {
class Module;
}

namespace attnc::tile {

/// The function named `kernel` must be launched with exactly `threads` threads in a block.
std::string to_ptx(llvm::Module& module, const std::string& kernel, int threads,
                   const compiler::cuda::InstructionSet& instructions);

}  // namespace attnc::tile
