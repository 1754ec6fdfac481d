// Compiles a spec's CUDA kernels, and embeds them in its table.
#pragma once

#include <filesystem>
#include <string>

#include "compiler/emit/library.h"
#include "compiler/emit/options.h"

namespace attnc::compiler::cuda {

/// Uses `work` for its own files, and puts the listings that the options ask for in `listings`.
void add_kernels(const dsl::Spec& spec, const GenerateOptions& options, Library& library,
                 const std::filesystem::path& work, const std::filesystem::path& listings);

/// Empty if this attnc was built without MLIR, and so cannot generate for CUDA.
std::string mlir_version();

}  // namespace attnc::compiler::cuda
