#include "compiler/cpu/builder/operands.h"

namespace attnc::compiler::cpu {

using Halide::Var;

Func from_strips(KernelBuilder& k, const void* const& member, const Expr& depth, dsl::DType type) {
  const Var d("d");
  const Var x("x");
  const Func strips = k.tile(member, {k.lanes(), depth * k.lanes()}, dsl::storage_type(type));
  const Func f("unpacked");
  f(d, x) = dsl::widen(strips(x % k.lanes(), d, x / k.lanes()), type);
  return f;
}

Expr constant_or(KernelBuilder& k, int dim, const int32_t& member) {
  return dim == dsl::HeadShape::kAny ? k.scalar(member) : dim;
}

Memory score_tile(KernelBuilder& k, const float* const& member) {
  return k.tile(member, {abi::kScoreStride});
}

Region whole_tile(KernelBuilder& k, const int32_t& rows, const int32_t& vectors) {
  return {{0, k.scalar(vectors) * k.lanes()}, {0, k.scalar(rows)}};
}

Func ones() {
  const Func one("one");
  one(Var("j")) = 1.0f;
  return one;
}

ScoreOperands::ScoreOperands(Kernel<abi::ScoreArgs>& k, const Expr& padded_dim)
    : rows(k.scalar(k.args.rows)),
      vectors(k.scalar(k.args.vectors)),
      queries(k.tile(k.args.queries, {abi::odd_lines(padded_dim)})),
      scores(score_tile(k, k.args.scores)) {}

WeightedSumOperands::WeightedSumOperands(Kernel<abi::WeightedSumArgs>& k, const Expr& dim)
    : rows(k.scalar(k.args.rows)),
      keys(k.scalar(k.args.keys)),
      vectors(vectors_in(dim, k.lanes())),
      weights(score_tile(k, k.args.weights)),
      rescale(k.tile(k.args.rescale)),
      output(k.tile(k.args.output, {vectors * k.lanes()})) {}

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
