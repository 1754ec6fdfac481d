// Takes the place of cuda_library.cpp in a build without MLIR.
#include <stdexcept>

#include "compiler/emit/cuda_library.h"

namespace attnc::compiler::cuda {

void add_kernels(const dsl::Spec& /*spec*/, const GenerateOptions& /*options*/,
                 Library& /*library*/, const std::filesystem::path& /*work*/,
                 const std::filesystem::path& /*listings*/) {
  throw std::runtime_error(
      "this attnc was built without MLIR, so it cannot generate CUDA kernels; install MLIR 22 "
      "(tools/setup cuda) and build again");
}

std::string mlir_version() { return {}; }

}  // namespace attnc::compiler::cuda
