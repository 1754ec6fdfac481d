#include "compiler/cpu/builder/operands.h"

namespace attnc::compiler::cpu {

using Halide::Var;

Func from_strips(KernelBuilder& k, const Field& field, const Expr& depth, dsl::DType type) {
  const Var d("d");
  const Var x("x");
  const Func strips = k.tile(field, {k.lanes(), depth * k.lanes()}, dsl::storage_type(type));
  const Func f("unpacked");
  f(d, x) = dsl::widen(strips(x % k.lanes(), d, x / k.lanes()), type);
  return f;
}

Expr constant_or(KernelBuilder& k, int dim, const Field& field) {
  return dim == dsl::HeadShape::kAny ? k.scalar(field) : dim;
}

Memory score_tile(KernelBuilder& k, const Field& field) {
  return k.tile(field, {abi::kScoreStride});
}

Region whole_tile(KernelBuilder& k, const Field& rows, const Field& vectors) {
  return {{0, k.scalar(vectors) * k.lanes()}, {0, k.scalar(rows)}};
}

Func ones() {
  const Func one("one");
  one(Var("j")) = 1.0f;
  return one;
}

ScoreOperands::ScoreOperands(KernelBuilder& k, const Expr& padded_dim)
    : rows(k.scalar(ATTNC_ARG(ScoreArgs, rows))),
      vectors(k.scalar(ATTNC_ARG(ScoreArgs, vectors))),
      queries(k.tile(ATTNC_ARG(ScoreArgs, queries), {abi::odd_lines(padded_dim)})),
      scores(score_tile(k, ATTNC_ARG(ScoreArgs, scores))) {}

WeightedSumOperands::WeightedSumOperands(KernelBuilder& k, const Expr& dim)
    : rows(k.scalar(ATTNC_ARG(WeightedSumArgs, rows))),
      keys(k.scalar(ATTNC_ARG(WeightedSumArgs, keys))),
      vectors(vectors_in(dim, k.lanes())),
      weights(score_tile(k, ATTNC_ARG(WeightedSumArgs, weights))),
      rescale(k.tile(ATTNC_ARG(WeightedSumArgs, rescale), {})),
      output(k.tile(ATTNC_ARG(WeightedSumArgs, output), {vectors * k.lanes()})) {}

dsl::Attention WeightedSumOperands::bind(KernelBuilder& k, const Expr& key_count,
                                         const Func& values) const {
  dsl::Attention a({.keys = key_count});
  k.given(a.scaled_weights, weights);
  k.given(a.value, values);
  k.given(a.rescale, rescale);
  k.given(a.prior.values, output);
  return a;
}

}  // namespace attnc::compiler::cpu
