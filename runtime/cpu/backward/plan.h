// The backward pass with its kernels chosen and its workspace measured.
#pragma once

#include <cstddef>

#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/forward/plan.h"

namespace attnc::runtime {

class BackwardPlan {
 public:
  /// Fails if the library was generated without a backward pass.
  explicit BackwardPlan(const Plan& forward);

  size_t workspace_size(const Problem& problem, const attnc_gradient_args& gradients) const;

  void check_and_run(const Problem& problem, const attnc_gradient_args& gradients, void* workspace,
                     size_t size) const;

 private:
  struct Scratch;

  /// Returns false if a gradient is not finite, which a `careful` run may mend.
  bool run(const Problem& problem, const attnc_gradient_args& gradients, void* workspace,
           bool careful) const;

  Selection selection_;
  Extents largest_;
  Executor executor_;
  int64_t max_rows_;
  size_t worker_size_;
  size_t workspace_size_;
};

}  // namespace attnc::runtime
