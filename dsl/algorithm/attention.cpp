#include "dsl/algorithm/attention.h"

#include "dsl/language/derivative.h"

namespace attnc::dsl {

using Halide::strict_float;

Attention::Attention(const BlockOptions& options) {
  const RDom d(0, options.dim, "d");
  const RDom k(0, options.keys, "k");
  dot = {Func("dot"), d};
  block_max = {Func("block_max"), k};
  block_sum = {Func("block_sum"), k};
  block_values = {Func("block_values"), k};

  // S = Q K^T. Stopping at the lowest finite number leaves -infinity to mean "hidden".
  dot.total(j, i) += query(d, i) * key(d, j);
  scores(j, i) = at_least(dot.total(j, i) * key_scale(j), kLowest);
  define_steps(options);

  // m' = max(m, max_j S). It starts finite, so a row of hidden keys needs no special case.
  block_max.total(i) = kLowest;
  block_max.total(i) = max(block_max.total(i), logits(k, i));
  result.max(i) = max(prior.max(i), block_max.total(i));

  // P = exp(S - m'), and a = exp(m - m').
  weights(j, i) = exp_below(logits(j, i), result.max(i), options.headroom);
  rescale(i) = exp_below(prior.max(i), result.max(i));

  // l' = a l + sum_j P.
  block_sum.total(i) += weights(k, i);
  result.sum(i) = rescale(i) * prior.sum(i) + block_sum.total(i);

  // O' = a O + P V. Summing each block from zero keeps rounding error low over many keys.
  kept_weights = options.dropout ? (*options.dropout)(weights) : weights;
  scaled_weights(j, i) = kept_weights(j, i) * value_scale(j);
  block_values.total(x, i) += scaled_weights(k, i) * value(x, k);
  result.values(x, i) = rescale(i) * prior.values(x, i) + block_values.total(x, i);
}

void Attention::define_steps(const BlockOptions& options) {
  logits = scores;
  const auto s = [&]() -> Expr { return logits(j, i); };
  const auto step = [&](abi::Step kind, const Expr& visible, const Expr& score) {
    const Func after("adjusted");
    after(j, i) = select(visible, score, -kInfinity);
    steps.push_back({kind, logits, after});
    logits = after;
  };
  const auto hide = [&](abi::Step kind, const Expr& visible) { step(kind, visible, s()); };
  const auto change = [&](abi::Step kind, const Expr& score, const Expr& derivative = {}) {
    step(kind, strict_float(s() != -kInfinity), at_least(score, kLowest));
    steps.back().derivative = derivative;
  };

  const Expr q = position(i);
  const Expr k = options.first_key + j;
  const auto of_spec = [&](const Expression& expression) {
    return lower(expression, {s(), options.batch, head(i), q, k}, options.params);
  };

  const Expr scale = options.argument_of(abi::kScale);
  change(abi::kScale, strict_float(s() * scale), scale);
  const Expr cap = options.argument_of(abi::kSoftcap);
  const Expr squashed = options.tanh(strict_float(s() / cap));
  change(abi::kSoftcap, cap * squashed, 1.0f - (squashed * squashed));
  if (!options.mask.empty()) hide(abi::kMask, of_spec(options.mask));
  if (!options.score.empty())
    change(abi::kScore, of_spec(options.score), of_spec(differentiate(options.score)));
  change(abi::kAlibi, strict_float(s() - slope(i) * Halide::cast<float>(abs(q - k))));
  step(abi::kBias, strict_float(s() != -kInfinity && bias(j, i) != -kInfinity),
       at_least(strict_float(s() + bias(j, i)), kLowest));
  hide(abi::kBand, band_begin(i) <= k && k < band_end(i));
}

Partial merge(const Partial& a, const Partial& b) {
  const Var i("i");
  const Var x("x");
  const Partial both{Func("merged_max"), Func("merged_sum"), Func("merged_values")};
  both.max(i) = max(a.max(i), b.max(i));
  const Expr share_a = exp_below(a.max(i), both.max(i));
  const Expr share_b = exp_below(b.max(i), both.max(i));
  both.sum(i) = share_a * a.sum(i) + share_b * b.sum(i);
  both.values(x, i) = share_a * a.values(x, i) + share_b * b.values(x, i);
  return both;
}

Expr weighted_mean(const Expr& total, const Expr& factor, const Expr& limit) {
  Lets lets;
  const Expr by = lets.bind(factor);
  const Expr sum = lets.bind(total);
  const Expr bound = lets.bind(strict_float(select(abs(sum) == kInfinity, kInfinity, limit)));
  const Expr mean = at_most(at_least(strict_float(sum * by), strict_float(0.0f - bound)), bound);
  return lets.around(strict_float(select(by == 0.0f, 0.0f, mean)));
}

Func normalize(const Partial& partial, const Expr& limit) {
  const Var i("i");
  const Var x("x");
  Func output("output");
  const Expr sum = partial.sum(i);
  output(x, i) = weighted_mean(partial.values(x, i),
                               strict_float(select(sum == 0.0f, 0.0f, 1.0f / sum)), limit);
  return output;
}

Epilogue::Epilogue(const Expr& max, const Expr& sum, const Expr& sink, const Expr& headroom) {
  Lets lets;
  const Expr logit = lets.bind(sink);
  const Expr peak = lets.bind(at_least(logit, max));
  const Expr share = lets.bind(exp_below(max, peak));
  const Expr of_sink = lets.bind(exp_below(logit, peak, headroom));
  const Expr total = lets.bind(strict_float((share * sum) + of_sink));
  const Expr whole = lets.bind(strict_float(total * Halide::cast<float>(1 << headroom)));
  factor = lets.around(strict_float(select(sum == 0.0f, 0.0f, share / total)));
  log_sum_exp = lets.around(strict_float(peak + lets.bind(log_of(whole))));
}

}  // namespace attnc::dsl
