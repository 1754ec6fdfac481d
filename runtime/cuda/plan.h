// Attention on CUDA, with its kernels loaded and its workspace measured.
#pragma once

#include <cstddef>
#include <string>

#include "runtime/call/problem.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/launch.h"

namespace attnc::runtime::cuda {

class Plan {
 public:
  Plan(const Device& device, const Signature& signature, const Extents& largest);

  std::string describe() const;
  size_t workspace_size() const { return workspace_size(largest_); }
  size_t workspace_size(const Extents& largest) const;

  void check_and_run(const Problem& problem, void* workspace, size_t size) const;
  /// Checks and runs a problem. Any workspace comes from attnc's memory pool.
  void run_once(const Problem& problem) const;

  /// Checks every argument but q, k, v and out. The `resolve` kernel checks the contents of lists
  /// such as kv_lengths, on the GPU.
  void check_options(const Problem& problem) const;
  /// Runs a checked problem. With `covers_all`, q_starts must give every row to some sequence.
  void run(const Problem& problem, void* workspace, bool covers_all = false) const;

 private:
  struct Choice {
    const Function& attend;
    std::optional<TensorMaps> maps;  ///< If the kernel takes them.
  };

  void check(const Problem& problem) const;
  Choice kernel_for(const Problem& problem) const;
  void launch(const Problem& problem, Choice& choice, void* workspace, bool covers_all) const;

  Device device_;
  Signature signature_;
  Extents largest_;
  Function resolve_, merge_, plain_, prefill_, decode_, groups_;
};

}  // namespace attnc::runtime::cuda
