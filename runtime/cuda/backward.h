// The backward pass on CUDA. Its kernels are loaded when they first run.
#pragma once

#include "runtime/cuda/plan.h"

namespace attnc::runtime::cuda {

class BackwardPlan {
 public:
  /// `forward` must outlive this.
  explicit BackwardPlan(const Plan& forward);

  size_t workspace_size(const Problem& problem, const attnc_gradient_args& gradients) const;

  void check_and_run(const Problem& problem, const attnc_gradient_args& gradients, void* workspace,
                     size_t size) const;
  /// Takes the workspace from attnc's memory pool.
  void run_once(const Problem& problem, const attnc_gradient_args& gradients) const;

 private:
  class Call;

  void check(const Problem& problem, const attnc_gradient_args& gradients) const;
  void run(const Problem& problem, const attnc_gradient_args& gradients, void* workspace) const;
  /// Returns the needs of all the kernels, for any call within these extents.
  Needs needs(const Extents& largest) const;
  const abi::cuda::GradientKernels& on_tensor_cores() const;

  const Plan& forward_;
};

}  // namespace attnc::runtime::cuda
