// From a spec to the files that an application links.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "compiler/base/target.h"
#include "compiler/emit/library.h"
#include "dsl/language/spec.h"

namespace attnc::compiler {

struct GenerateOptions {
  std::vector<CpuTarget> targets;
  std::vector<abi::Target> cuda_targets;
  Schedules tuned;
  bool emit_stmt = false;      ///< Each unit's lowered Halide statement.
  bool emit_assembly = false;  ///< Each unit's assembly.
  bool emit_mlir = false;      ///< Each tensor-core kernel, after each pass.
  bool emit_ptx = false;       ///< Each CUDA kernel.
  bool cubins = true;          ///< Whether ptxas, if it is on the PATH, assembles the PTX too.
  bool shared = false;         ///< lib<name>.so too, which needs `cc` or $CC to link.
};

/// Writes <name>.h and lib<name>.a into `directory`, each atomically and only once all has
/// compiled. The same input gives the same bytes.
void generate(const dsl::Spec& spec, const GenerateOptions& options,
              const std::filesystem::path& directory);

/// Links the objects that `generate` would make of `units` into a shared library with no table.
void compile_shared(const std::vector<Unit>& units, const std::filesystem::path& output);

std::string halide_version();

}  // namespace attnc::compiler
