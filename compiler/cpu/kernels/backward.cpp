// The schedule of the gradient. Its products are tiled as prefill's are, on staged operands.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"
#include "dsl/algorithm/gradient.h"

namespace attnc::compiler::cpu {
namespace {

using dsl::Gradient;

// The components are in the lanes. The tile is only broadcast from, so it needs no transpose.
void accumulate(Kernel<abi::AccumulateArgs>& k, RegisterTile largest, int fixed_dim,
                Arithmetic arithmetic, Gradient::Sum Gradient::* which) {
  const Expr vectors = vectors_in(constant_or(k, fixed_dim, k.args.dim), k.lanes());
  const Expr rows = k.scalar(k.args.rows);
  const Expr keys = k.scalar(k.args.keys);
  const bool of_queries = which == &Gradient::d_query;
  const Halide::Type word = dsl::word_type(arithmetic);
  const Memory tile =
      k.tile(k.args.tile, {of_queries ? abi::weight_stride(arithmetic) : abi::kScoreStride}, word);
  const Memory staged = k.tile(k.args.staged, {abi::odd_lines(vectors * k.lanes())}, word);
  const Memory total = k.tile(k.args.total, {vectors * k.lanes()});
  for (const auto& [registers, region] :
       cover_head(of_queries ? rows : keys, vectors, largest, k.lanes())) {
    const Gradient g({.arithmetic = arithmetic,
                      .rows = vectors_in(rows, per_word(arithmetic)) * per_word(arithmetic),
                      .keys = whole_strides(k, keys, arithmetic)});
    const Gradient::Sum& sum = g.*which;
    k.given(sum.tile.left, tile);
    k.given(sum.tile.right, staged);
    k.given(sum.prior, total);
    schedule_outer_product(sum.result, sum.tile, registers, k.lanes());
    k.compute(sum.result, total, region);
  }
}

}  // namespace

void d_query(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int dim, Arithmetic arithmetic) {
  accumulate(k, tile, dim, arithmetic, &Gradient::d_query);
}

void d_key(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int dim, Arithmetic arithmetic) {
  accumulate(k, tile, dim, arithmetic, &Gradient::d_key);
}

void d_value(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int value_dim,
             Arithmetic arithmetic) {
  accumulate(k, tile, value_dim, arithmetic, &Gradient::d_value);
}

// Keys are in the lanes, and the softmax's gradient is formed as the product leaves the registers.
void d_logits(Kernel<abi::LogitsArgs>& k, RegisterTile largest, int value_dim,
              Arithmetic arithmetic) {
  const Depth depth(k, constant_or(k, value_dim, k.args.dim), arithmetic);
  const Halide::Type word = dsl::word_type(arithmetic);
  const Expr rows = k.scalar(k.args.rows);
  const Expr vectors = k.scalar(k.args.vectors);
  const Memory d_output = k.tile(k.args.d_output, {abi::odd_lines(depth.words)}, word);
  const Func values = from_strips(k, k.args.values, depth.in_strips, word);
  const Memory weights = score_tile(k, k.args.weights);
  const Memory kept_weights = score_tile(k, k.args.kept_weights);
  const Memory delta = k.tile(k.args.delta);
  const Memory result = score_tile(k, k.args.d_logits);
  k.look_ahead(k.args.ahead, rows * vectors);
  for (const auto& [tile, region] : cover_product(rows, vectors, largest, k.lanes())) {
    const Gradient g({.arithmetic = arithmetic, .value_dim = depth.terms});
    k.given(g.d_kept.left, d_output);
    k.given(g.d_kept.right, values);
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
  const Gradient g({.value_dim = width});
  k.given(g.output, k.tile(k.args.output, {abi::odd_lines(width)}));
  k.given(g.d_output, k.tile(k.args.d_output, {abi::odd_lines(width)}));
  k.compute(reduced_by_rows(g.mean, g.output_dot, 1, k.lanes()), k.tile(k.args.mean),
            {{0, k.scalar(k.args.rows)}});
}

void running_delta(Kernel<abi::RunningDeltaArgs>& k) {
  const Expr keys = k.scalar(k.args.vectors) * k.lanes();
  const Memory total = k.tile(k.args.total);
  const Memory terms = score_tile(k, k.args.terms);
  const Memory rescale = k.tile(k.args.rescale);
  for (const Span& rows : cover(k.scalar(k.args.rows), rows_at_once(k), {1})) {
    const dsl::RunningDelta d(keys);
    k.given(d.terms, terms);
    k.given(d.rescale, rescale);
    k.given(d.prior, total);
    k.compute(reduced_by_rows(d.result, d.block, rows.step, k.lanes()), total, {rows.range()});
  }
}

void row_gradients(Kernel<abi::RowGradientArgs>& k) {
  const Halide::Var i("i");
  const abi::RowArgs& of = k.args.row;
  const Expr rows = k.scalar(of.rows);
  const Memory sum = k.tile(of.sum);
  const Memory delta = k.tile(k.args.delta);
  const Memory sinks = k.tile(k.args.sinks);
  dsl::Epilogue row(k.tile(of.max).read(i), sum.read(i), {}, k.scalar(of.headroom));
  row.factor = select(k.scalar(k.args.is_mean) != 0, 1.0f, row.factor);
  const dsl::RowGradient g(row, k.tile(k.args.total).read(i), delta.read(i), sinks.read(i));
  // Each result replaces an input that the later ones do not read.
  store_each_row(k, rows, i, g.d_sink, sinks);
  store_each_row(k, rows, i, g.delta, delta);
  store_each_row(k, rows, i, row.share, sum);
}

void restore(Kernel<abi::RestoreArgs>& k) {
  const Halide::Range keys(0, k.scalar(k.args.vectors) * k.lanes());
  const Memory saved_max = k.tile(k.args.saved_max);
  for (const Span& rows : cover(k.scalar(k.args.rows), rows_at_once(k), {1})) {
    const dsl::RestoredTile t(k.scalar(k.args.headroom));
    k.given(t.saved_weights, score_tile(k, k.args.saved_weights));
    k.given(t.terms, score_tile(k, k.args.terms));
    k.given(t.saved_max, saved_max);
    k.given(t.peak, k.tile(k.args.peak));
    k.given(t.share, k.tile(k.args.share));
    k.given(t.delta, k.tile(k.args.delta));
    k.compute(vectorized(t.factor, rows.step), saved_max, {rows.range()});
    k.compute(vectorized(t.weights, k.lanes(), std::min(rows.step, 4)),
              score_tile(k, k.args.weights), {keys, rows.range()});
    k.compute(vectorized(t.d_logits, k.lanes(), std::min(rows.step, 4)),
              score_tile(k, k.args.d_logits), {keys, rows.range()});
  }
}

void recompute_weights(Kernel<abi::RecomputeWeightsArgs>& k, Arithmetic arithmetic) {
  const Memory tile = score_tile(k, k.args.logits);
  const Gradient g({.arithmetic = arithmetic});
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
