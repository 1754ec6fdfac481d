// The two products of attention with the queries in the lanes.
//
// Keys and values are read where they lie, and no sum crosses the lanes. So little work stands
// beside the products, which is what counts when a head has few keys or few queries.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {
namespace {

/// Each key of a tile takes a register for its address.
constexpr int kMostKeysInTile = 8;
constexpr int kMostRowsInTile = 12;

Memory lying(KernelBuilder& k, const abi::Operand& operand) {
  return k.tile(operand.staged, {k.scalar(operand.stride)}, Halide::Float(32));
}

}  // namespace

// Each component of a key is broadcast against a few vectors of queries.
void short_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest) {
  const Expr dim = k.scalar(k.args.dim);
  const Expr key_count = k.scalar(k.args.rows);
  const Expr vectors = k.scalar(k.args.vectors);
  const Func queries =
      from_strips(k, k.args.queries, vectors_in(dim, k.lanes()) * k.lanes(), Halide::Float(32));
  const Memory keys = lying(k, k.args.keys);
  const Memory scores = short_tile(k, k.args.scores);
  k.look_ahead(k.args.ahead, key_count * vectors);
  for (const auto& [tile, region] :
       cover_any_width(key_count, vectors, largest, k.lanes(), kMostKeysInTile)) {
    const dsl::Attention a({.dim = dim});
    k.given(a.query, queries);
    k.given(a.key, keys);
    k.given(a.key_scale, ones());
    const Func by_key = transposed(a.scores);
    schedule_outer_product(by_key, a.dot, tile, k.lanes(), 1);
    k.compute(by_key, scores, region);
    k.pace(kRowTile, tile.rows * tile.vectors);
  }
}

// Weights are broadcast, so it costs nothing that they are transposed.
void short_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest) {
  const WeightedSumOperands in(k, k.scalar(k.args.dim), Arithmetic::f32);
  const Func weights = transposed(k.tile(k.args.weights, {abi::kShortStride}, Halide::Float(32)));
  const Memory values = lying(k, k.args.values);
  k.look_ahead(k.args.ahead, in.rows * in.vectors);
  for (const auto& [tile, region] :
       cover_any_width(in.rows, in.vectors, largest, k.lanes(), kMostRowsInTile)) {
    const dsl::Attention a = in.bind(k, in.keys, values);
    k.given(a.block_values.left, weights);
    schedule_outer_product(a.result.values, a.block_values, tile, k.lanes(), 1);
    k.compute(a.result.values, in.output, region);
    k.pace(kRowTile, tile.rows * tile.vectors);
  }
}

}  // namespace attnc::compiler::cpu
