// Attention on CUDA, with its kernels loaded and its workspace measured.
#pragma once

#include <cstddef>
#include <string>

#include "runtime/call/problem.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/launch.h"

namespace attnc::runtime::cuda {

/// What a layer adds to a call of attention. Its q_starts must give every row to some sequence.
struct InLayer {
  Address head_names = 0;
  int64_t ring_rows = 0;  ///< If this is not 0, the keys wrap around in that many rows.
};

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
  void check(const Problem& problem) const;
  /// Runs a checked problem.
  void run(const Problem& problem, void* workspace, const InLayer* layer = nullptr) const;

  const Device& device() const { return device_; }
  const Signature& signature() const { return signature_; }
  const Extents& largest() const { return largest_; }
  const abi::cuda::HeadKernels& head() const { return *head_; }
  const Prologue& prologue() const { return prologue_; }

 private:
  struct Choice {
    const Function& attend;
    std::optional<TensorMaps> maps;  ///< If the kernel takes them.
  };

  Choice kernel_for(const Problem& problem, bool may_use_tma = true) const;
  /// Runs the chosen kernel, and then any repair.
  void attend(const Problem& problem, Choice& choice, void* workspace, const InLayer* layer) const;
  void launch(const Problem& problem, Choice& choice, const Grid& grid, void* workspace,
              const InLayer* layer) const;
  Grid repair_grid(const Problem& problem) const {
    return Grid(*plain_.kernel, problem).for_repair();
  }

  Device device_;
  Signature signature_;
  Extents largest_;
  const abi::cuda::HeadKernels* head_;
  Prologue prologue_;
  Function merge_, plain_, prefill_, decode_, groups_, dropout_;
};

}  // namespace attnc::runtime::cuda
