#include "compiler/cpu/builder/operands.h"

namespace attnc::compiler::cpu {

using Halide::Var;

Location::Blocks codes_in(dsl::DType type, int bytes) {
  return {.elements = dsl::code_bytes(type) / bytes,
          .size = bytes_in(type, abi::kBlock),
          .start = is_blocked(type) ? abi::kScaleBytes : 0};
}

Location::Blocks scales_in(dsl::DType type) { return {1, bytes_in(type, abi::kBlock), 0}; }

Func stored_rows(KernelBuilder& k, RowTable rows, dsl::DType type, const Expr& width) {
  if (is_blocked(type)) {
    return dsl::dequantised(type, k.rows(rows, Halide::UInt(8), codes_in(type, 1)),
                            k.rows(rows, Halide::UInt(16), scales_in(type)));
  }
  const Var x("x");
  const Var row("row");
  const Func f("widened");
  f(x, row) = dsl::widen(k.rows(rows, dsl::storage_type(type), width).read(x, row), type);
  return f;
}

Func widened_rows(KernelBuilder& k, RowTable rows, const float* const& scales, dsl::DType type,
                  const Expr& width) {
  Func stored = stored_rows(k, rows, type, width);
  if (type != dsl::DType::i8) return stored;
  const Var x("x");
  const Var row("row");
  const Func f("scaled");
  f(x, row) = stored(x, row) * k.tile(scales).read(row);
  return f;
}

Func from_strips(KernelBuilder& k, const Func& strips) {
  const Var d("d");
  const Var x("x");
  const Func f("unpacked");
  f(d, x) = strips(x % k.lanes(), d, x / k.lanes());
  return f;
}

Func from_strips(KernelBuilder& k, const void* const& member, const Expr& depth,
                 Halide::Type type) {
  return from_strips(k, k.tile(member, {k.lanes(), depth * k.lanes()}, type));
}

void store_in_strips(KernelBuilder& k, const Func& rows, const Memory& strips, const Expr& depth,
                     const Expr& count) {
  const Var lane("lane");
  const Var d("d");
  const Var strip("strip");
  Func in_strips("strips");
  in_strips(lane, d, strip) = rows(d, (strip * k.lanes()) + lane);

  // One strided store for each lane: Halide joins them into a transpose in registers.
  in_strips.vectorize(d, k.lanes(), Halide::TailStrategy::RoundUp).unroll(lane);
  k.compute(in_strips, strips, {{0, k.lanes()}, {0, depth}, {0, count}});
}

// A narrow row is summed to the end of its last vector, since i8's rotation fills that.
Depth::Depth(const KernelBuilder& k, const Expr& dim, Arithmetic arithmetic) {
  const Expr vectors = vectors_in(dim, k.lanes());
  terms = arithmetic == Arithmetic::f32 ? whole_strides(k, dim, arithmetic) : vectors * k.lanes();
  words = vectors * (k.lanes() / per_word(arithmetic));
  in_strips = vectors_in(words, k.lanes()) * k.lanes();
}

Expr constant_or(KernelBuilder& k, int dim, const int32_t& member) {
  return dim == dsl::HeadShape::kAny ? k.scalar(member) : dim;
}

Memory score_tile(KernelBuilder& k, const float* const& member) {
  return k.tile(member, {abi::kScoreStride});
}

Memory short_tile(KernelBuilder& k, const float* const& member) {
  return k.tile(member, {abi::kShortStride});
}

Region whole_tile(KernelBuilder& k, const int32_t& rows, const int32_t& vectors) {
  return {{0, k.scalar(vectors) * k.lanes()}, {0, k.scalar(rows)}};
}

Func ones() {
  const Func one("one");
  one(Var("j")) = 1.0f;
  return one;
}

ScoreOperands::ScoreOperands(Kernel<abi::ScoreArgs>& k, const Expr& words, Arithmetic arithmetic)
    : rows(k.scalar(k.args.rows)),
      vectors(k.scalar(k.args.vectors)),
      queries(k.tile(k.args.queries, {abi::odd_lines(words)}, dsl::word_type(arithmetic))),
      scores(score_tile(k, k.args.scores)) {}

WeightedSumOperands::WeightedSumOperands(Kernel<abi::WeightedSumArgs>& k, const Expr& dim,
                                         Arithmetic arithmetic)
    : arithmetic(arithmetic),
      rows(k.scalar(k.args.rows)),
      keys(k.scalar(k.args.keys)),
      vectors(vectors_in(dim, k.lanes())),
      weights(k.tile(k.args.weights, {abi::weight_stride(arithmetic)}, dsl::word_type(arithmetic))),
      rescale(k.tile(k.args.rescale)),
      output(k.tile(k.args.output, {vectors * k.lanes()})) {}

dsl::Attention WeightedSumOperands::bind(KernelBuilder& k, const Expr& key_count,
                                         const Func& values) const {
  dsl::Attention a({.arithmetic = arithmetic, .keys = key_count});
  k.given(a.block_values.left, weights);
  k.given(a.block_values.right, values);
  k.given(a.rescale, rescale);
  k.given(a.prior.values, output);
  return a;
}

void WeightedSumOperands::add_totals(KernelBuilder& k, const float* const& totals) const {
  const Expr width = vectors * k.lanes();
  const dsl::Attention a({});
  k.given(a.block_values.total, k.tile(totals, {width}));
  k.given(a.rescale, rescale);
  k.given(a.prior.values, output);
  k.compute(vectorized(a.result.values, k.lanes()), output, {{0, width}, {0, rows}});
}

}  // namespace attnc::compiler::cpu
