// Kernels for a command to run: the stock ones, or a spec's, generated and loaded on the spot.
#pragma once

#include <attnc/attnc.hpp>

#include <memory>
#include <optional>
#include <string>

#include "compiler/base/process.h"
#include "compiler/emit/generate.h"
#include "dsl/language/spec.h"

namespace attnc::tools {

class LoadedLibrary {
 public:
  /// The stock library that this program was linked with.
  LoadedLibrary();
  /// Generates and loads the objects that `generate` would ship. The default target is the one that
  /// would run here.
  explicit LoadedLibrary(dsl::Spec spec, compiler::GenerateOptions options = {},
                         std::optional<compiler::Clock::time_point> deadline = std::nullopt);
  /// Wraps a kernel table that was linked in memory. The caller keeps its kernels loaded.
  LoadedLibrary(dsl::Spec spec, std::vector<uint64_t> table);
  /// Returns a spec file's kernels, or the stock ones if the path is empty.
  static LoadedLibrary open(const std::string& spec_path);

  const dsl::Spec& spec() const { return spec_; }
  const attnc_library& table() const { return *table_; }
  /// Whether the library has only CUDA kernels. If so, `options` selects CUDA.
  bool is_for_gpu() const { return table_->target_count == 0; }
  Options options(int threads, std::optional<abi::Arithmetic> arithmetic = {}) const;

 private:
  dsl::Spec spec_;
  std::shared_ptr<void> owner_;
  const attnc_library* table_;
};

/// Returns the target that the stock kernels would use: the best, or the one that ATTNC_TARGET
/// names.
compiler::CpuTarget running_target();

}  // namespace attnc::tools
