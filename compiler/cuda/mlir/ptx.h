// LLVM's optimiser and its NVPTX back end.
#pragma once

#include <string>

namespace llvm {
class Module;
}

namespace attnc::tile {

/// For sm_80. The function named `kernel` must be launched with just that many threads.
std::string to_ptx(llvm::Module& module, const std::string& kernel, int threads);

}  // namespace attnc::tile
