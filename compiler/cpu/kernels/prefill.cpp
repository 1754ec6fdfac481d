// The two products of attention for many query rows, on staged keys and values.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {
namespace {

/// LLVM regroups a chain of plain integer additions, and then runs out of registers.
int unrolled(const KernelBuilder& k, Arithmetic arithmetic) {
  return is_integer(arithmetic) && !k.target().fuses(arithmetic) ? 1
                                                                 : steps_in_stride(k, arithmetic);
}

}  // namespace

// Keys are in the lanes, so a row of scores is contiguous, as a row of a mask is.
void prefill_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, int head_dim,
                   Arithmetic arithmetic) {
  const Depth depth(k, constant_or(k, head_dim, k.args.dim), arithmetic);
  const ScoreOperands in(k, depth.words, arithmetic);
  const Func keys = from_strips(k, k.args.keys.staged, depth.in_strips, dsl::word_type(arithmetic));
  const Memory query_scales = k.tile(k.args.query_scales);
  const Memory key_scales = k.tile(k.args.keys.scales);
  const Memory key_offsets = k.tile(k.args.keys.offsets);
  k.look_ahead(k.args.ahead, in.rows * in.vectors);
  for (const auto& [tile, region] : cover_product(in.rows, in.vectors, largest, k.lanes())) {
    const dsl::Attention a({.arithmetic = arithmetic,
                            .zero_point = k.target().zero_point(arithmetic),
                            .dim = depth.terms});
    k.given(a.dot.left, in.queries);
    k.given(a.dot.right, keys);
    k.given(a.key_scale, ones());
    k.given(a.queries.step, query_scales);
    if (is_integer(arithmetic)) k.given(a.keys.step, key_scales);
    k.given(a.key_offset, key_offsets);
    schedule_outer_product(a.scores, a.dot, tile, k.lanes(), unrolled(k, arithmetic));
    k.compute(a.scores, in.scores, region);
    k.pace(kRowTile, tile.rows * tile.vectors);
  }
}

// Value components are in the lanes, so the output needs no transpose.
void prefill_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, int value_dim,
                          Arithmetic arithmetic) {
  const WeightedSumOperands in(k, constant_or(k, value_dim, k.args.dim), arithmetic);
  const Memory values = k.tile(k.args.values.staged, {abi::odd_lines(in.vectors * k.lanes())},
                               dsl::word_type(arithmetic));
  const Memory weight_scales = k.tile(k.args.weight_scales);
  k.look_ahead(k.args.ahead, in.rows * in.vectors);
  for (const auto& [tile, region] : cover_head(in.rows, in.vectors, largest, k.lanes())) {
    const dsl::Attention a = in.bind(k, whole_strides(k, in.keys, arithmetic), values);
    k.given(a.rounded_weights.step, weight_scales);
    schedule_outer_product(a.result.values, a.block_values, tile, k.lanes(),
                           unrolled(k, arithmetic));
    k.compute(a.result.values, in.output, region);
    k.pace(kRowTile, tile.rows * tile.vectors);
  }
}

}  // namespace attnc::compiler::cpu
