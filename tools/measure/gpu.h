// Runs the commands' problems on a GPU. The driver does not survive a fork, and the tuner forks. So
// only child processes may use this file, except for `probe_gpus`.
#pragma once

#include <attnc/attnc.hpp>
#include <string>
#include <vector>

#include "runtime/call/param_block.h"

namespace attnc::tools {

struct GpuFacts {
  std::string name;
  int capability;  ///< Such as 86.
};

/// Lists the GPUs by ordinal, from a child process. Throws std::runtime_error if there is no driver
/// or GPU.
std::vector<GpuFacts> probe_gpus();

/// A problem of dense tensors, copied to the first GPU for as long as the process lives.
class GpuProblem {
 public:
  /// `host` has `caches` copies of its keys, values and scales end to end, and points to the first.
  GpuProblem(const AttentionArgs& host, const attnc_library& library, int64_t caches);
  GpuProblem(const GpuProblem&) = delete;
  GpuProblem& operator=(const GpuProblem&) = delete;

  const AttentionArgs& args() const { return args_; }

  /// Returns when the GPU has finished.
  void run(const Plan& plan, const AttentionArgs& args);
  /// Copies the output back into the host's tensor.
  void fetch_output(const attnc_tensor& host) const;

 private:
  AttentionArgs args_;
  runtime::ParamBlock params_;
  void* workspace_ = nullptr;
  size_t workspace_size_ = 0;
};

}  // namespace attnc::tools
