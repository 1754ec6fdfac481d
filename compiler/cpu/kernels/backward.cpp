// The schedule of the gradient. Its products are tiled as prefill's are, on staged operands.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"
#include "dsl/algorithm/gradient.h"

namespace attnc::compiler::cpu {
namespace {

using dsl::Gradient;

/// One of the products that end in a gradient: total += tile * rows, with the tile either way up.
struct Accumulation {
  Gradient::Sum Gradient::* sum;
  Func Gradient::* tile;
  Func Gradient::* rows;
};

// The components are in the lanes. The tile is only broadcast from, so it needs no transpose.
void accumulate(Kernel<abi::AccumulateArgs>& k, RegisterTile largest, int fixed_dim,
                const Accumulation& which) {
  const Expr vectors = vectors_in(constant_or(k, fixed_dim, k.args.dim), k.lanes());
  const Expr rows = k.scalar(k.args.rows);
  const Expr keys = k.scalar(k.args.keys);
  const Memory tile = score_tile(k, k.args.tile);
  const Memory staged =
      k.tile(k.args.staged, {abi::odd_lines(vectors * k.lanes())}, Halide::Float(32));
  const Memory total = k.tile(k.args.total, {vectors * k.lanes()});
  const Expr height = which.sum == &Gradient::d_query ? rows : keys;
  for (const auto& [registers, region] : cover_product(height, vectors, largest, k.lanes())) {
    const Gradient g({.rows = rows, .keys = whole_strides(keys)});
    const Gradient::Sum& sum = g.*which.sum;
    k.given(g.*which.tile, tile);
    k.given(g.*which.rows, staged);
    k.given(sum.prior, total);
    schedule_outer_product(sum.result, sum.tile, registers, k.lanes());
    k.compute(sum.result, total, region);
  }
}

}  // namespace

void d_query(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int dim) {
  accumulate(k, tile, dim, {&Gradient::d_query, &Gradient::d_scores, &Gradient::key});
}

void d_key(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int dim) {
  accumulate(k, tile, dim, {&Gradient::d_key, &Gradient::d_scores, &Gradient::query});
}

void d_value(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int value_dim) {
  accumulate(k, tile, value_dim,
             {&Gradient::d_value, &Gradient::kept_weights, &Gradient::d_output});
}

// Keys are in the lanes, and the softmax's gradient is formed as the product leaves the registers.
void d_logits(Kernel<abi::LogitsArgs>& k, RegisterTile largest, int value_dim) {
  const Expr dim = constant_or(k, value_dim, k.args.dim);
  const Expr padded_dim = vectors_in(dim, k.lanes()) * k.lanes();
  const Expr rows = k.scalar(k.args.rows);
  const Expr vectors = k.scalar(k.args.vectors);
  const Memory d_output = k.tile(k.args.d_output, {abi::odd_lines(padded_dim)});
  const Func values = from_strips(k, k.args.values, padded_dim, dsl::DType::f32);
  const Memory weights = score_tile(k, k.args.weights);
  const Memory kept_weights = score_tile(k, k.args.kept_weights);
  const Memory delta = k.tile(k.args.delta);
  const Memory result = score_tile(k, k.args.d_logits);
  k.look_ahead(k.args.ahead, rows * vectors);
  for (const auto& [tile, region] : cover_product(rows, vectors, largest, k.lanes())) {
    const Gradient g({.value_dim = whole_strides(dim)});
    k.given(g.d_output, d_output);
    k.given(g.value, values);
    k.given(g.weights, weights);
    k.given(g.kept_weights, kept_weights);
    k.given(g.delta, delta);
    schedule_outer_product(g.d_logits, g.d_kept, tile, k.lanes());
    k.compute(g.d_logits, result, region);
    k.pace(kRowTile, tile.rows * tile.vectors);
  }
}

void delta(Kernel<abi::DeltaArgs>& k) {
  const Expr width = k.scalar(k.args.vectors) * k.lanes();
  const Memory result = k.tile(k.args.delta);
  const Gradient g({.value_dim = width});
  k.given(g.output, k.tile(k.args.output, {abi::odd_lines(width)}));
  k.given(g.d_output, k.tile(k.args.d_output, {abi::odd_lines(width)}));
  k.given(g.d_lse, result);
  k.compute(reduced_by_rows(g.delta, g.output_dot, 1, k.lanes()), result,
            {{0, k.scalar(k.args.rows)}});
}

void running_delta(Kernel<abi::RunningDeltaArgs>& k) {
  const dsl::RunningDelta d(k.scalar(k.args.vectors) * k.lanes());
  const Memory total = k.tile(k.args.total);
  k.given(d.terms, score_tile(k, k.args.terms));
  k.given(d.rescale, k.tile(k.args.rescale));
  k.given(d.prior, total);
  k.compute(reduced_by_rows(d.result, d.block, 1, k.lanes()), total, {{0, k.scalar(k.args.rows)}});
}

void recompute_weights(Kernel<abi::RecomputeWeightsArgs>& k) {
  const Memory tile = score_tile(k, k.args.logits);
  const Gradient g({});
  k.given(g.logits, tile);
  k.given(g.peak, k.tile(k.args.peak));
  k.given(g.share, k.tile(k.args.share));
  k.compute(vectorized(g.weights, k.lanes()), tile, whole_tile(k, k.args.rows, k.args.vectors));
}

void d_scores(Kernel<abi::ChainArgs>& k) {
  const Memory tile = score_tile(k, k.args.d_logits);
  const Gradient g({});
  k.given(g.d_logits, tile);
  k.given(g.derivative, score_tile(k, k.args.derivatives));
  k.compute(vectorized(g.d_scores, k.lanes()), tile, whole_tile(k, k.args.rows, k.args.vectors));
}

}  // namespace attnc::compiler::cpu
