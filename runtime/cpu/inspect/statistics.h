// Statistics of each query's softmax weights, gathered tile by tile.
#pragma once

#include <utility>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// `shape` is that of the queries, with all the heads that there are names for.
void check_statistics(const attnc_statistics_args& wanted, const attnc_tensor& shape);

/// For the heads that do not run.
void fill_with_nan(const attnc_statistics_args& wanted);

/// Only making the plan allocates.
class StatisticsPlan {
 public:
  /// The problem's contents must have been checked.
  StatisticsPlan(const Selection& kernels, const Executor& executor, const Problem& problem);

  /// The problem may differ from the plan's in its heads and keys.
  void run(const Problem& problem, const attnc_statistics_args& wanted) const;

 private:
  Selection selection_;
  Executor executor_;
  int64_t rows_;
  size_t each_;
  Buffer workspace_;
  std::vector<std::pair<int64_t, Range>> pieces_;  // A sequence, and some of its queries.
};

}  // namespace attnc::runtime
