#include "dsl/algorithm/attention.h"

#include <algorithm>

namespace attnc::dsl {

using Halide::strict_float;

Attention::Attention(const BlockOptions& options) {
  const Arithmetic arithmetic = options.arithmetic;
  const RDom d(0, options.dim / per_word(arithmetic), "d");
  const RDom k(0, options.keys, "k");
  const RDom w(0, options.keys / per_word(arithmetic), "w");
  block_max = {Func("block_max"), k};
  block_sum = {Func("block_sum"), k};

  // S = Q K^T. Stopping at the lowest finite number leaves -infinity to mean "hidden".
  queries = score_operand(arithmetic, query, options.dim, options.zero_point);
  keys = score_operand(arithmetic, key, options.dim);
  dot = {{Func("dot"), d}, queries.along, keys.along};
  if (options.zero_point != 0) dot.total(j, i) = key_offset(j);
  dot.total(j, i) += dot_of_words(arithmetic, dot.left(d, i), dot.right(d, j));
  const Expr unit = arithmetic == Arithmetic::f32
                        ? key_scale(j)
                        : strictly(Strict::multiply, queries.step(i), keys.step(j));
  scores(j, i) = at_least(Halide::cast<float>(dot.total(j, i)) * unit, kLowest);
  define_steps(options);

  // m' = max(m, max_j S). It starts finite, so a row of hidden keys needs no special case.
  block_max.total(i) = kLowest;
  block_max.total(i) = max(block_max.total(i), logits(k, i));
  result.max(i) = max(prior.max(i), block_max.total(i));

  // P = exp(S - m'), and a = exp(m - m').
  const auto& exp = options.math.exp_below;
  weights(j, i) = exp(logits(j, i), result.max(i), options.headroom, exp_degree(arithmetic));
  rescale(i) = exp(prior.max(i), result.max(i), 0, kExactDegree);

  // l' = a l + sum_j P.
  block_sum.total(i) += weights(k, i);
  result.sum(i) = rescale(i) * prior.sum(i) + block_sum.total(i);

  // O' = a O + P V. Summing each block from zero keeps rounding error low over many keys.
  kept_weights = options.dropout ? (*options.dropout)(weights) : weights;
  scaled_weights(j, i) = is_integer(arithmetic)
                             ? strictly(Strict::multiply, kept_weights(j, i), value_scale(j))
                             : kept_weights(j, i) * value_scale(j);
  rounded_weights = weight_operand(arithmetic, scaled_weights, options.keys, options.zero_point);
  block_values = {{Func("block_values"), w},
                  rounded_weights.along,
                  value_operand(arithmetic, value, options.value_dim).across};
  block_values.total(x, i) +=
      dot_of_words(arithmetic, block_values.left(w, i), block_values.right(x, w));
  Expr added = Halide::cast<float>(block_values.total(x, i));
  if (is_integer(arithmetic)) {
    // The two factors are applied in turn, since their product may underflow.
    added = strictly(Strict::multiply, strictly(Strict::multiply, added, value_unit(arithmetic)),
                     rounded_weights.step(i));
  }
  result.values(x, i) = rescale(i) * prior.values(x, i) + added;
}

Point<Expr> Attention::point(const BlockOptions& o, const Expr& score) const {
  const Expr k = o.chosen_keys.defined() ? Expr(o.chosen_keys(j)) : o.first_key + j;
  // Halide would move a signed offset to the other side of a comparison, where it can overflow.
  const Expr row = Halide::reinterpret<int32_t>(Halide::reinterpret<uint32_t>(position(i)) -
                                                Halide::reinterpret<uint32_t>(o.q_offset));
  return {score, o.batch, head(i), position(i), k, row, o.q_length, o.kv_length};
}

// The steps after the spec's score only add to it, so the logit has the score's derivative.
Attention::Sensitivity Attention::sensitivity(const BlockOptions& options, Site site) const {
  const Point<Expr> at = point(options, spec_input(j, i));
  return {lower(differentiate(options.score, site), at, options.params),
          lower_offset(options.score, site.node, at, options.params)};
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
  // Before the band and the dense mask, only a spec can have hidden a key.
  const auto is_visible = [&] {
    const auto is_of_spec = [](const Step& each) {
      return each.kind == abi::kMask || each.kind == abi::kScore;
    };
    return std::ranges::any_of(steps, is_of_spec) ? strict_float(s() != -kInfinity) : always();
  };
  const auto change = [&](abi::Step kind, const Expr& score, const Expr& derivative = {}) {
    step(kind, is_visible(), score);
    steps.back().derivative = derivative;
  };

  const Expr q = position(i);
  const Expr k = point(options, s()).key;
  const auto of_spec = [&](const Expression& expression) {
    return lower(expression, point(options, s()), options.params);
  };

  const Expr scale = options.argument_of(abi::kScale);
  change(abi::kScale, at_least(strict_float(s() * scale), kLowest), scale);
  const Expr cap = options.argument_of(abi::kSoftcap);
  const Expr squashed = options.math.tanh_of_ratio(s(), cap);
  change(abi::kSoftcap, strictly(Strict::multiply, cap, squashed), 1.0f - (squashed * squashed));
  steps.back().rises = true;
  if (!options.mask.empty()) hide(abi::kMask, of_spec(options.mask));
  spec_input = logits;
  if (!options.score.empty()) {
    const Expr score = of_spec(options.score);
    change(abi::kScore, options.minus_inf_hides ? score : at_least(score, kLowest),
           of_spec(differentiate(options.score)));
  }
  change(abi::kAlibi,
         at_least(strict_float(s() - slope(i) * Halide::cast<float>(abs(q - k))), kLowest));
  mask_slope(i) = 1.0f;
  step(abi::kBias, is_visible() && strict_float(bias(j, i) != -kInfinity),
       at_least(strict_float(s() + mask_slope(i) * bias(j, i)), kLowest));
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
  Expr rescale = 1.0f;
  peak = max;
  total = sum;
  if (sink.defined()) {
    const Expr logit = lets.bind(sink);
    peak = lets.bind(at_least(logit, max));
    rescale = lets.bind(exp_below(max, peak));
    const Expr of_sink = lets.bind(exp_below(logit, peak, headroom));
    total = lets.bind(strict_float((rescale * sum) + of_sink));
  }
  const Expr whole = lets.bind(strict_float(total * Halide::cast<float>(1 << headroom)));
  factor = strict_float(select(sum == 0.0f, 0.0f, rescale / total));
  share = strict_float(select(whole == 0.0f, 0.0f, 1.0f / whole));
  log_sum_exp = strict_float(peak + lets.bind(log_of(whole)));
  for (Expr* result : {&peak, &total, &factor, &share, &log_sum_exp})
    *result = lets.around(*result);
}

}  // namespace attnc::dsl
