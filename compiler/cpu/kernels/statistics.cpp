// The schedule of a tile's statistics.
#include "dsl/algorithm/statistics.h"

#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {

void summarise(Kernel<abi::SummariseArgs>& k) {
  const Expr keys = k.scalar(k.args.vectors) * k.lanes();
  const Halide::Range rows(0, k.scalar(k.args.rows));
  const dsl::Statistics s(keys, k.scalar(k.args.first_key));
  k.given(s.weights, score_tile(k, k.args.weights));
  k.given(s.total, k.tile(k.args.totals));
  k.given(s.position, k.tile(k.args.positions));

  // A row at a time, since the logarithms give the lanes enough to do.
  const auto gather = [&](const dsl::Statistics::Mean& mean, const Memory& sums) {
    k.given(mean.prior, sums);
    k.compute(reduced_by_rows(mean.result, mean.block, 1, k.lanes()), sums, {rows});
  };
  gather(s.entropy, k.tile(k.args.entropy));
  gather(s.distance, k.tile(k.args.distance));
}

}  // namespace attnc::compiler::cpu
