// Attention with its kernels chosen and its workspace measured.
#pragma once

#include <cstddef>

#include "runtime/dispatch.h"
#include "runtime/problem.h"

namespace attnc::runtime {

class Plan {
 public:
  Plan(const Selection& selection, const Extents& largest, const Workers& workers);
  Plan(const Backend& backend, const Problem& largest);

  const Selection& selection() const { return selection_; }
  size_t workspace_size() const { return workspace_size_; }

  /// Fails unless `problem` is one that this was made for.
  void check_covers(const Problem& problem) const;

  /// Cannot fail, if the problem and its contents have been checked.
  void run(const Problem& problem, void* workspace) const;

 private:
  struct Scratch;

  Selection selection_;
  Extents largest_;
  Workers workers_;
  int64_t max_rows_;
  size_t worker_size_;
  size_t workspace_size_;
};

}  // namespace attnc::runtime
