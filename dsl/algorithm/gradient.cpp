#include "dsl/algorithm/gradient.h"

namespace attnc::dsl {

Expr chain(const Expr& d_logit, const Expr& derivative) {
  return Halide::strict_float(select(d_logit == 0.0f, 0.0f, d_logit * derivative));
}

Gradient::Gradient(const Extents& extents, const Dropout& dropout, const Elementary& math) {
  const Arithmetic arithmetic = extents.arithmetic;
  const RDom c(0, extents.value_dim / per_word(arithmetic), "c");
  const RDom r(0, extents.rows / per_word(arithmetic), "r");
  const RDom k(0, extents.keys / per_word(arithmetic), "k");
  output_dot = {Func("output_dot"), RDom(0, extents.value_dim, "c")};
  const auto accumulate = [&](Sum& sum, const Var& row, const RDom& over, const Func& tile,
                              const Func& rows) {
    const bool transposed = row.same_as(j);
    const Operand left(arithmetic, tile);
    sum.tile = {{Func("tile_sum"), over},
                transposed ? left.across : left.along,
                Operand(arithmetic, rows).across};
    sum.tile.total(x, row) +=
        dot_of_words(arithmetic, transposed ? sum.tile.left(row, over) : sum.tile.left(over, row),
                     sum.tile.right(x, over));
    sum.result(x, row) = sum.prior(x, row) + sum.tile.total(x, row);
  };

  // sum_j P dP = dO . O, which needs no keys.
  output_dot.total(i) += d_output(output_dot.r, i) * output(output_dot.r, i);
  mean(i) = output_dot.total(i);

  // P = exp(S - L), and P' is P after dropout.
  weights(j, i) = math.exp_below(logits(j, i), peak(i), 0, exp_degree(arithmetic)) * share(i);
  kept_weights = dropout(weights);

  // dP' = dO V^T, and dS = P (dP - D) = P' dP' - P D.
  d_kept = {
      {Func("d_kept"), c}, Operand(arithmetic, d_output).along, Operand(arithmetic, value).along};
  d_kept.total(j, i) += dot_of_words(arithmetic, d_kept.left(c, i), d_kept.right(c, j));
  d_logits(j, i) = kept_weights(j, i) * d_kept.total(j, i) - weights(j, i) * delta(i);

  // Back through the optional steps.
  d_scores(j, i) = chain(d_logits(j, i), derivative(j, i));

  // dV += P'^T dO, dK += dS^T Q, and dQ += dS K.
  accumulate(d_value, j, r, kept_weights, d_output);
  accumulate(d_key, j, r, d_scores, query);
  accumulate(d_query, i, k, d_scores, key);
}

RunningDelta::RunningDelta(const Expr& keys) : block{Func("block_delta"), RDom(0, keys, "k")} {
  const Var i("i");
  block.total(i) += terms(block.r, i);
  result(i) = rescale(i) * prior(i) + block.total(i);
}

// D = sum_j P dP - dL. A sink is a key without a value, so its gradient is -P D.
RowGradient::RowGradient(const Epilogue& row, const Expr& total, const Expr& d_lse,
                         const Expr& sink) {
  const Expr is_empty = Halide::strict_float(row.total == 0.0f);
  delta = select(is_empty, 0.0f, strictly(Strict::subtract, chain(row.factor, total), d_lse));
  const Expr weight = strictly(Strict::multiply, exp_below(sink, row.peak), row.share);
  d_sink = strictly(Strict::subtract, 0.0f, strictly(Strict::multiply, weight, delta));
}

RestoredTile::RestoredTile(const Expr& headroom) {
  const Var i("i");
  const Var j("j");
  factor(i) = exp_below(saved_max(i), peak(i)) * (share(i) * Halide::cast<float>(1 << headroom));
  weights(j, i) = saved_weights(j, i) * factor(i);
  d_logits(j, i) = terms(j, i) * factor(i) - weights(j, i) * delta(i);
}

}  // namespace attnc::dsl
