#include "tools/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "tools/reference/elements.h"
#include "tools/reference/evaluate.h"

namespace attnc::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// One head of one sequence, however it is stored.
class Head {
 public:
  Head(const attnc_attention_args& args, int64_t sequence, int64_t head)
      : a_(args), b_(sequence), h_(head) {}

  int64_t q_length() const {
    return a_.q_starts ? a_.q_starts[b_ + 1] - a_.q_starts[b_] : a_.q.shape[2];
  }

  int64_t kv_length() const {
    if (a_.kv_lengths) return a_.kv_lengths[b_];
    return a_.kv_starts ? a_.kv_starts[b_ + 1] - a_.kv_starts[b_] : a_.k.shape[2];
  }

  int64_t position(int64_t i) const {
    if (a_.q_offsets) return a_.q_offsets[b_] + i;
    return (a_.has_q_offset ? a_.q_offset : kv_length() - q_length()) + i;
  }

  double by_query(const attnc_tensor& t, int64_t i, int64_t d) const {
    return a_.q_starts ? at(t, 0, h_, a_.q_starts[b_] + i, d) : at(t, b_, h_, i, d);
  }

  /// Row j of k or v, scaled if it is quantised.
  void by_key(const attnc_tensor& t, const attnc_tensor& scales, int64_t j,
              std::vector<double>& row) const {
    const int64_t head = h_ / (a_.q.shape[1] / t.shape[1]);
    int64_t batch = b_;
    if (a_.page_table) {
      batch = a_.page_table[(b_ * a_.pages_per_sequence) + (j / t.shape[2])];
      j %= t.shape[2];
    } else if (a_.kv_starts) {
      batch = 0;
      j += a_.kv_starts[b_];
    }
    const double scale = t.dtype == ATTNC_I8 ? at(scales, batch, head, j, 0) : 1;
    row.resize(t.shape[3]);
    for (int64_t d = 0; d < t.shape[3]; ++d) row[d] = scale * at(t, batch, head, j, d);
  }

  /// The dense mask, as an additive one.
  double bias(int64_t i, int64_t j) const {
    const attnc_tensor& m = a_.mask;
    if (m.dtype == ATTNC_NONE) return 0;
    const auto spread = [&](int axis, int64_t index) { return m.shape[axis] == 1 ? 0 : index; };
    const double value = at(m, spread(0, b_), spread(1, h_), spread(2, i), spread(3, j));
    if (m.dtype != ATTNC_BOOL) return value;
    return value != 0 ? 0 : -kInfinity;
  }

 private:
  const attnc_attention_args& a_;
  int64_t b_, h_;
};

bool in_band(const attnc_attention_args& a, int64_t p, int64_t j) {
  if (a.causal && j > p) return false;
  return !a.has_window || ((a.window_left < 0 || p - j <= a.window_left) &&
                           (a.window_right < 0 || j - p <= a.window_right));
}

/// The score of each key, or nothing if it is hidden.
std::vector<std::optional<double>> scores_of(const attnc_attention_args& a, const dsl::Spec& spec,
                                             int64_t b, int64_t h, int64_t i) {
  const Head head(a, b, h);
  const int64_t p = head.position(i);
  const double scale = a.has_scale ? a.scale : 1 / std::sqrt(a.q.shape[3]);
  std::vector<double> query(a.q.shape[3]);
  std::vector<double> key;
  for (int64_t d = 0; d < a.q.shape[3]; ++d) query[d] = head.by_query(a.q, i, d);

  std::vector<std::optional<double>> scores(head.kv_length());
  for (int64_t j = 0; j < head.kv_length(); ++j) {
    if (!in_band(a, p, j) || head.bias(i, j) == -kInfinity) continue;
    head.by_key(a.k, a.k_scales, j, key);
    double s = scale * std::inner_product(query.begin(), query.end(), key.begin(), 0.0);
    if (a.softcap != 0) s = a.softcap * std::tanh(s / a.softcap);
    if (!spec.mask.empty() && evaluate(spec.mask, spec, a.params, {s, b, h, p, j}) == 0) continue;
    if (!spec.score.empty()) s = evaluate(spec.score, spec, a.params, {s, b, h, p, j});
    if (a.alibi_slopes) s -= a.alibi_slopes[h] * static_cast<double>(std::abs(p - j));
    scores[j] = s + head.bias(i, j);
  }
  return scores;
}

}  // namespace

Row attend(const attnc_attention_args& a, const dsl::Spec& spec, int64_t b, int64_t h, int64_t i) {
  const auto scores = scores_of(a, spec, b, h, i);
  const double sink = a.sinks ? a.sinks[h] : -kInfinity;
  Row row = {std::vector<double>(scores.size()), std::vector<double>(a.v.shape[3]), sink};
  if (std::ranges::none_of(scores, &std::optional<double>::has_value)) return row;

  double peak = sink;
  for (const auto& score : scores) peak = std::max(peak, score.value_or(peak));
  double sum = std::exp(sink - peak);
  for (const auto& score : scores) sum += score ? std::exp(*score - peak) : 0;
  row.log_sum_exp = peak + std::log(sum);

  std::vector<double> value;
  for (int64_t j = 0; j < std::ssize(scores); ++j) {
    const std::optional<double> score = scores[j];
    if (!score) continue;
    row.weights[j] = std::exp(*score - peak) / sum;
    if (row.output.empty()) continue;
    Head(a, b, h).by_key(a.v, a.v_scales, j, value);
    for (size_t x = 0; x < value.size(); ++x) row.output[x] += row.weights[j] * value[x];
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
  for (int64_t b = 0; b < (a.q_starts ? a.sequences : a.q.shape[0]); ++b) {
    for (int64_t h = 0; h < a.q.shape[1]; ++h) {
      const Head head(a, b, h);
      for (; i < head.q_length(); i += step) {
        const Row row = attend(a, spec, b, h, i);
        for (int64_t x = 0; x < a.v.shape[3]; ++x)
          errors.output.add(head.by_query(a.out, i, x), row.output[x]);
        if (!a.lse.data) continue;
        // Its error is absolute near 0, so it is measured on a scale of at least 1.
        errors.log_sum_exp.add(head.by_query(a.lse, i, 0), row.log_sum_exp);
        errors.log_sum_exp.add(1, 1);
      }
      i -= head.q_length();
    }
  }
  return errors;
}

}  // namespace attnc::reference
