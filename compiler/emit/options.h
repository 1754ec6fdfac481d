// What the generator is asked to produce.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compiler/base/target.h"
#include "compiler/schedule/space.h"

namespace attnc::compiler {

/// The folder `objects` in $ATTNC_CACHE_DIR, or an empty path if that is unset or empty.
inline std::filesystem::path default_object_cache() {
  const char* const root = std::getenv("ATTNC_CACHE_DIR");  // NOLINT(concurrency-mt-unsafe)
  return root && *root ? std::filesystem::path(root) / "objects" : std::filesystem::path();
}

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
  std::filesystem::path cache = default_object_cache();  ///< If it is empty, nothing is kept.
  /// Is called after each object that had to be compiled.
  std::function<void(size_t done, size_t total)> on_progress;

  bool wants_listings() const { return emit_stmt || emit_assembly || emit_mlir || emit_ptx; }
};

}  // namespace attnc::compiler
