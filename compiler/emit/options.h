// What the generator is asked to produce.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compiler/base/target.h"
#include "compiler/schedule/space.h"

namespace attnc::compiler {

struct GenerateOptions {
  std::vector<CpuTarget> targets;
  std::vector<abi::Target> cuda_targets;
  Schedules tuned;
  /// Compiles the one CPU target's kernels in this target's instructions, and lists them under its
  /// name. LLVM splits the vectors, so a CPU without AVX-512 can test all but those instructions.
  std::optional<abi::Target> compile_as;
  bool emit_stmt = false;      ///< Each unit's lowered Halide statement.
  bool emit_assembly = false;  ///< Each unit's assembly.
  bool emit_mlir = false;      ///< Each tensor-core kernel, after each pass.
  bool emit_ptx = false;       ///< Each CUDA kernel.
  bool cubins = true;          ///< Whether ptxas, if it is on the PATH, assembles the PTX too.
  bool shared = false;         ///< lib<name>.so too, which needs `cc` or $CC to link.
  /// Paths and contents that are replaced together with the library, such as a depfile.
  std::map<std::filesystem::path, std::string> other_files;
};

}  // namespace attnc::compiler
