// Attention with its kernels chosen and its workspace measured.
#pragma once

#include <cstddef>
#include <string>

#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

class Plan {
 public:
  Plan(const Selection& selection, const Extents& largest, const Executor& executor);
  Plan(const Backend& backend, const Problem& largest);

  std::string describe() const { return selection_.describe(selection_.for_extents(largest_)); }
  size_t workspace_size() const { return workspace_size_; }
  const Selection& selection() const { return selection_; }
  const Extents& largest() const { return largest_; }
  const Executor& executor() const { return executor_; }

  void check_and_run(const Problem& problem, void* workspace, size_t size) const;

  /// The problem and its contents must have been checked. Only an interruption makes this fail.
  void run(const Problem& problem, void* workspace) const;

 private:
  struct Scratch;

  Selection selection_;
  Extents largest_;
  Executor executor_;
  int64_t max_rows_;
  size_t worker_size_;
  size_t workspace_size_;
};

}  // namespace attnc::runtime
