// The schedule of a tile's statistics.
#include "dsl/algorithm/statistics.h"

#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {

void summarise(KernelBuilder& k) {
  const Expr keys = k.scalar(ATTNC_ARG(SummariseArgs, vectors)) * k.lanes();
  const Halide::Range rows(0, k.scalar(ATTNC_ARG(SummariseArgs, rows)));
  const dsl::Statistics s(keys, k.scalar(ATTNC_ARG(SummariseArgs, first_key)));
  k.given(s.weights, score_tile(k, ATTNC_ARG(SummariseArgs, weights)));
  k.given(s.total, k.tile(ATTNC_ARG(SummariseArgs, totals), {}));
  k.given(s.position, k.tile(ATTNC_ARG(SummariseArgs, positions), {}, Halide::Int(32)));

  // A row at a time, since the logarithms give the lanes enough to do.
  const auto gather = [&](const dsl::Statistics::Mean& mean, const Memory& sums) {
    k.given(mean.prior, sums);
    k.compute(reduced_by_rows(mean.result, mean.block, 1, k.lanes()), sums, {rows});
  };
  gather(s.entropy, k.tile(ATTNC_ARG(SummariseArgs, entropy), {}));
  gather(s.distance, k.tile(ATTNC_ARG(SummariseArgs, distance), {}));
}

}  // namespace attnc::compiler::cpu
