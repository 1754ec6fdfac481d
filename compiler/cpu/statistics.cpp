// The schedule of a tile's statistics.
#include "dsl/statistics.h"

#include "compiler/cpu/kernels.h"
#include "compiler/cpu/tiling.h"

namespace attnc::compiler::cpu {

void summarise(KernelBuilder& k) {
  const Expr keys = k.scalar(ATTNC_ARG(SummariseArgs, vectors)) * k.lanes();
  const Halide::Range rows(0, k.scalar(ATTNC_ARG(SummariseArgs, rows)));
  const dsl::Statistics s(keys, k.scalar(ATTNC_ARG(SummariseArgs, first_key)));
  k.given(s.weights, k.tile(ATTNC_ARG(SummariseArgs, weights), {abi::kScoreStride}));
  k.given(s.total, k.tile(ATTNC_ARG(SummariseArgs, totals), {}));
  k.given(s.position, k.tile(ATTNC_ARG(SummariseArgs, positions), {}, Halide::Int(32)));

  // A row at a time, since the logarithms give the lanes enough to do.
  const auto gather = [&](const dsl::Statistics::Mean& mean, const Memory& sums) {
    const Halide::Var row("row");
    Func(mean.result).split(s.i, row, s.i, 1, Halide::TailStrategy::RoundUp).vectorize(s.i);
    schedule_lane_reduction(mean.result, row, mean.block, k.lanes());
    k.given(mean.prior, sums);
    k.compute(mean.result, sums, {rows});
  };
  gather(s.entropy, k.tile(ATTNC_ARG(SummariseArgs, entropy), {}));
  gather(s.distance, k.tile(ATTNC_ARG(SummariseArgs, distance), {}));
}

}  // namespace attnc::compiler::cpu
