// What the commands need of a GPU. The driver does not survive a fork, and the tuner forks, so all
// but `probe_gpus` is for its child processes.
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

/// By ordinal, asked in a child process. Throws std::runtime_error if there is no driver or GPU.
std::vector<GpuFacts> probe_gpus();

/// A problem of dense tensors, copied to the first GPU for as long as the process lives.
class GpuProblem {
 public:
  /// Keys, values and their scales are the first of `caches` that lie end to end.
  GpuProblem(const AttentionArgs& host, const attnc_library& library, int64_t caches);
  GpuProblem(const GpuProblem&) = delete;
  GpuProblem& operator=(const GpuProblem&) = delete;

  const AttentionArgs& args() const { return args_; }

  /// Returns when the GPU has finished.
  void run(const Plan& plan, const AttentionArgs& args);
  /// Into the tensor that the problem was copied from.
  void fetch_output(const attnc_tensor& host) const;

 private:
  AttentionArgs args_;
  runtime::ParamBlock params_;
  void* workspace_ = nullptr;
  size_t workspace_size_ = 0;
};

}  // namespace attnc::tools
