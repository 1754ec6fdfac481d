// The two products of attention for many query rows, on staged keys and values.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {

// Keys are in the lanes, so a row of scores is contiguous, as a row of a mask is.
void prefill_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, int head_dim) {
  const Expr dim = constant_or(k, head_dim, k.args.dim);
  const Expr padded_dim = vectors_in(dim, k.lanes()) * k.lanes();
  const ScoreOperands in(k, padded_dim);
  const Func keys = from_strips(k, k.args.keys.staged, padded_dim, dsl::DType::f32);
  k.look_ahead(k.args.ahead, in.rows * in.vectors);
  for (const auto& [tile, region] : cover_product(in.rows, in.vectors, largest, k.lanes())) {
    const dsl::Attention a({.dim = whole_strides(dim)});
    k.given(a.query, in.queries);
    k.given(a.key, keys);
    k.given(a.key_scale, ones());
    schedule_outer_product(a.scores, a.dot, tile, k.lanes());
    k.compute(a.scores, in.scores, region);
    k.pace(kRowTile, tile.rows * tile.vectors);
  }
}

// Value components are in the lanes, so the output needs no transpose.
void prefill_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, int value_dim) {
  const WeightedSumOperands in(k, constant_or(k, value_dim, k.args.dim));
  const Func values =
      k.tile(k.args.values.staged, {abi::odd_lines(in.vectors * k.lanes())}, Halide::Float(32));
  k.look_ahead(k.args.ahead, in.rows * in.vectors);
  for (const auto& [tile, region] : cover_product(in.rows, in.vectors, largest, k.lanes())) {
    const dsl::Attention a = in.bind(k, whole_strides(in.keys), values);
    schedule_outer_product(a.result.values, a.block_values, tile, k.lanes());
    k.compute(a.result.values, in.output, region);
    k.pace(kRowTile, tile.rows * tile.vectors);
  }
}

}  // namespace attnc::compiler::cpu
