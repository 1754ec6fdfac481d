// Statistics of each query's softmax weights, gathered tile by tile.
#pragma once

#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// `shape` is that of the queries, with all the heads that there are names for.
void check_statistics(const attnc_statistics_args& wanted, const attnc_tensor& shape);

/// For the heads that do not run.
void fill_with_nan(const attnc_statistics_args& wanted);

/// Of a problem whose contents are checked. It allocates its own scratch.
void gather_statistics(const Selection& kernels, const Executor& executor, const Problem& problem,
                       const attnc_statistics_args& wanted);

}  // namespace attnc::runtime
