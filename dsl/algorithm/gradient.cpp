#include "dsl/algorithm/gradient.h"

namespace attnc::dsl {

Gradient::Gradient(const Extents& extents, const Dropout& dropout) {
  const RDom c(0, extents.value_dim, "c");
  const RDom r(0, extents.rows, "r");
  const RDom k(0, extents.keys, "k");
  output_dot = {Func("output_dot"), c};
  d_kept = {Func("d_kept"), c};
  const auto accumulate = [&](Sum& sum, const Var& row, const RDom& over, const Expr& term) {
    sum.tile = {Func("tile_sum"), over};
    sum.tile.total(x, row) += term;
    sum.result(x, row) = sum.prior(x, row) + sum.tile.total(x, row);
  };

  // D = sum_j P dP - dL, where the sum is dO . O and so needs no keys.
  output_dot.total(i) += d_output(c, i) * output(c, i);
  delta(i) = output_dot.total(i) - d_lse(i);

  // P = exp(S - L), and P' is P after dropout.
  weights(j, i) = exp_below(logits(j, i), peak(i)) * share(i);
  kept_weights = dropout(weights);

  // dP' = dO V^T, and dS = P (dP - D) = P' dP' - P D.
  d_kept.total(j, i) += d_output(c, i) * value(c, j);
  d_logits(j, i) = kept_weights(j, i) * d_kept.total(j, i) - weights(j, i) * delta(i);

  // Back through the optional steps. A hidden pair's derivative may be NaN.
  d_scores(j, i) =
      Halide::strict_float(select(d_logits(j, i) == 0.0f, 0.0f, d_logits(j, i) * derivative(j, i)));

  // dV += P'^T dO, dK += dS^T Q, and dQ += dS K.
  accumulate(d_value, j, r, kept_weights(j, r) * d_output(x, r));
  accumulate(d_key, j, r, d_scores(j, r) * query(x, r));
  accumulate(d_query, i, k, d_scores(k, i) * key(x, k));
}

RunningDelta::RunningDelta(const Expr& keys) : block{Func("block_delta"), RDom(0, keys, "k")} {
  const Var i("i");
  block.total(i) += terms(block.r, i);
  result(i) = rescale(i) * prior(i) + block.total(i);
}

}  // namespace attnc::dsl
