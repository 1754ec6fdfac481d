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
void accumulate(KernelBuilder& k, RegisterTile largest, int fixed_dim, const Accumulation& which) {
  const Expr vectors =
      vectors_in(constant_or(k, fixed_dim, ATTNC_ARG(AccumulateArgs, dim)), k.lanes());
  const Expr rows = k.scalar(ATTNC_ARG(AccumulateArgs, rows));
  const Expr keys = k.scalar(ATTNC_ARG(AccumulateArgs, keys));
  const Memory tile = score_tile(k, ATTNC_ARG(AccumulateArgs, tile));
  const Memory staged =
      k.tile(ATTNC_ARG(AccumulateArgs, staged), {abi::odd_lines(vectors * k.lanes())});
  const Memory total = k.tile(ATTNC_ARG(AccumulateArgs, total), {vectors * k.lanes()});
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

void d_query(KernelBuilder& k, RegisterTile tile, int dim) {
  accumulate(k, tile, dim, {&Gradient::d_query, &Gradient::d_scores, &Gradient::key});
}

void d_key(KernelBuilder& k, RegisterTile tile, int dim) {
  accumulate(k, tile, dim, {&Gradient::d_key, &Gradient::d_scores, &Gradient::query});
}

void d_value(KernelBuilder& k, RegisterTile tile, int value_dim) {
  accumulate(k, tile, value_dim,
             {&Gradient::d_value, &Gradient::kept_weights, &Gradient::d_output});
}

// Keys are in the lanes, and the softmax's gradient is formed as the product leaves the registers.
void d_logits(KernelBuilder& k, RegisterTile largest, int value_dim) {
  const Expr dim = constant_or(k, value_dim, ATTNC_ARG(LogitsArgs, dim));
  const Expr padded_dim = vectors_in(dim, k.lanes()) * k.lanes();
  const Expr rows = k.scalar(ATTNC_ARG(LogitsArgs, rows));
  const Expr vectors = k.scalar(ATTNC_ARG(LogitsArgs, vectors));
  const Memory d_output = k.tile(ATTNC_ARG(LogitsArgs, d_output), {abi::odd_lines(padded_dim)});
  const Func values = from_strips(k, ATTNC_ARG(LogitsArgs, values), padded_dim, dsl::DType::f32);
  const Memory weights = score_tile(k, ATTNC_ARG(LogitsArgs, weights));
  const Memory kept_weights = score_tile(k, ATTNC_ARG(LogitsArgs, kept_weights));
  const Memory delta = k.tile(ATTNC_ARG(LogitsArgs, delta), {});
  const Memory result = score_tile(k, ATTNC_ARG(LogitsArgs, d_logits));
  k.look_ahead(ATTNC_ARG(LogitsArgs, ahead), rows * vectors);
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

void delta(KernelBuilder& k) {
  const Expr width = k.scalar(ATTNC_ARG(DeltaArgs, vectors)) * k.lanes();
  const Memory result = k.tile(ATTNC_ARG(DeltaArgs, delta), {});
  const Gradient g({.value_dim = width});
  k.given(g.output, k.tile(ATTNC_ARG(DeltaArgs, output), {abi::odd_lines(width)}));
  k.given(g.d_output, k.tile(ATTNC_ARG(DeltaArgs, d_output), {abi::odd_lines(width)}));
  k.given(g.d_lse, result);
  k.compute(reduced_by_rows(g.delta, g.output_dot, 1, k.lanes()), result,
            {{0, k.scalar(ATTNC_ARG(DeltaArgs, rows))}});
}

void running_delta(KernelBuilder& k) {
  const dsl::RunningDelta d(k.scalar(ATTNC_ARG(RunningDeltaArgs, vectors)) * k.lanes());
  const Memory total = k.tile(ATTNC_ARG(RunningDeltaArgs, total), {});
  k.given(d.terms, score_tile(k, ATTNC_ARG(RunningDeltaArgs, terms)));
  k.given(d.rescale, k.tile(ATTNC_ARG(RunningDeltaArgs, rescale), {}));
  k.given(d.prior, total);
  k.compute(reduced_by_rows(d.result, d.block, 1, k.lanes()), total,
            {{0, k.scalar(ATTNC_ARG(RunningDeltaArgs, rows))}});
}

void recompute_weights(KernelBuilder& k) {
  const Memory tile = score_tile(k, ATTNC_ARG(RecomputeWeightsArgs, logits));
  const Gradient g({});
  k.given(g.logits, tile);
  k.given(g.peak, k.tile(ATTNC_ARG(RecomputeWeightsArgs, peak), {}));
  k.given(g.share, k.tile(ATTNC_ARG(RecomputeWeightsArgs, share), {}));
  k.compute(vectorized(g.weights, k.lanes()), tile,
            whole_tile(k, ATTNC_ARG(RecomputeWeightsArgs, rows),
                       ATTNC_ARG(RecomputeWeightsArgs, vectors)));
}

void d_scores(KernelBuilder& k) {
  const Memory tile = score_tile(k, ATTNC_ARG(ChainArgs, d_logits));
  const Gradient g({});
  k.given(g.d_logits, tile);
  k.given(g.derivative, score_tile(k, ATTNC_ARG(ChainArgs, derivatives)));
  k.compute(vectorized(g.d_scores, k.lanes()), tile,
            whole_tile(k, ATTNC_ARG(ChainArgs, rows), ATTNC_ARG(ChainArgs, vectors)));
}

}  // namespace attnc::compiler::cpu
