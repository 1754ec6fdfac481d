#include "tools/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "tools/reference/evaluate.h"
#include "tools/reference/head.h"

namespace attnc::reference {
namespace {

bool in_band(const attnc_attention_args& a, int64_t p, int64_t j) {
  if (a.causal && j > p) return false;
  return !a.has_window || ((a.window_left < 0 || p - j <= a.window_left) &&
                           (a.window_right < 0 || j - p <= a.window_right));
}

/// The factor that dropout gives a weight, as docs/training.md defines it.
double dropout_factor(const attnc_attention_args& a, int64_t b, int64_t h, int64_t p, int64_t j) {
  if (a.dropout == 0) return 1;
  uint64_t z = a.dropout_seed;
  for (const uint64_t step : std::initializer_list<int64_t>{1, b + 1, h + 1, p + 1}) {
    z += step * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    z ^= z >> 31;
  }
  const auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  const uint32_t draw = mix(mix(j ^ z) + (z >> 32)) >> 1;
  return draw < std::floor(a.dropout * 0x1p31) ? 0 : 1 / (1 - a.dropout);
}

struct Logit : Dual {
  Position at;
};

/// Returns each key's logit and its derivative with respect to q.k, or nothing for a hidden key.
std::vector<std::optional<Logit>> scores_of(const attnc_attention_args& a, const dsl::Spec& spec,
                                            int64_t b, int64_t h, int64_t i) {
  const Head head(a, b, h);
  const int64_t p = head.position(i);
  const double scale = scale_of(a);
  const std::vector<double> query = head.by_query(a.q, i);
  std::vector<double> key;

  std::vector<std::optional<Logit>> scores(head.kv_length());
  const std::vector<bool> chosen = head.chosen(i);
  for (int64_t j = 0; j < head.kv_length(); ++j) {
    if (!chosen[j] || !in_band(a, p, j) || head.bias(i, j) == -kInfinity) continue;
    head.by_key(a.k, a.k_scales, j, key);
    double s = scale * dot(query, key);
    double slope = scale;
    if (a.softcap != 0) {
      slope /= std::pow(std::cosh(s / a.softcap), 2);
      s = a.softcap * std::tanh(s / a.softcap);
    }
    const Position at = {s, b, h, p, j, i, head.q_length(), head.kv_length()};
    if (!spec.mask.empty() && evaluate(spec.mask, spec, a.params, at) == 0) continue;
    if (!spec.score.empty()) {
      const Dual changed = evaluate_dual(spec.score, spec, a.params, at);
      if (spec.minus_inf_hides && changed.value == -kInfinity) continue;
      s = changed.value;
      slope *= changed.slope;
    }
    if (a.alibi_slopes) s -= a.alibi_slopes[h] * static_cast<double>(std::abs(p - j));
    scores[j] = {{s + head.bias(i, j), slope}, at};
  }
  return scores;
}

}  // namespace

Row attend(const attnc_attention_args& a, const dsl::Spec& spec, int64_t b, int64_t h, int64_t i) {
  const auto scores = scores_of(a, spec, b, h, i);
  const double sink = a.sinks ? a.sinks[h] : -kInfinity;
  const std::vector<double> zeros(scores.size());
  Row row = {zeros, std::vector<double>(a.v.shape[3]), sink, zeros,
             zeros, sink > -kInfinity ? 1. : 0};
  if (std::ranges::none_of(scores, &std::optional<Logit>::has_value)) return row;

  if (!spec.score.empty()) row.positions.resize(scores.size());
  double peak = sink;
  for (const auto& score : scores) peak = score ? std::max(peak, score->value) : peak;
  double sum = std::exp(sink - peak);
  for (const auto& score : scores) sum += score ? std::exp(score->value - peak) : 0;
  row.log_sum_exp = peak + std::log(sum);
  row.sink_weight = std::exp(sink - peak) / sum;

  std::vector<double> value;
  for (int64_t j = 0; j < std::ssize(scores); ++j) {
    const std::optional<Logit>& score = scores[j];
    if (!score) continue;
    row.slopes[j] = score->slope;
    if (!spec.score.empty()) row.positions[j] = score->at;
    row.softmax[j] = std::exp(score->value - peak) / sum;
    row.weights[j] = row.softmax[j] * dropout_factor(a, b, h, Head(a, b, h).position(i), j);
    if (row.output.empty()) continue;
    Head(a, b, h).by_key(a.v, a.v_scales, j, value);
    add_multiple(row.output, row.weights[j], value);
  }
  return row;
}

void Distance::add(double actual, double expected) {
  if (std::isfinite(actual) && std::isfinite(expected)) {
    error_ += (actual - expected) * (actual - expected);
    norm_ += expected * expected;
  } else if (actual != expected && !(std::isnan(actual) && std::isnan(expected))) {
    error_ = kInfinity;
  }
}

double Distance::relative() const { return error_ == 0 ? 0 : std::sqrt(error_ / norm_); }

Errors compare(const attnc_attention_args& a, const dsl::Spec& spec, int64_t step) {
  Errors errors;
  int64_t i = 0;
  for (int64_t b = 0; b < sequence_count(a); ++b) {
    for (int64_t h = 0; h < a.q.shape[1]; ++h) {
      const Head head(a, b, h);
      for (; i < head.q_length(); i += step) {
        const Row row = attend(a, spec, b, h, i);
        const std::vector<double> output = head.by_query(a.out, i);
        for (int64_t x = 0; x < a.v.shape[3]; ++x) errors.output.add(output[x], row.output[x]);
        if (!a.lse.data) continue;
        // Near 0 only the absolute error matters, so each row adds at least 1 to the norm.
        errors.log_sum_exp.add(at(a.lse, head.query(i)), row.log_sum_exp);
        errors.log_sum_exp.add(1, 1);
      }
      i -= head.q_length();
    }
  }
  return errors;
}

}  // namespace attnc::reference
