#include "tools/reference/gradient.h"

#include <algorithm>
#include <span>

#include "tools/reference/head.h"

namespace attnc::reference {
namespace {

/// A dense f64 array in the shape of a gradient. If that gradient was not asked for, additions are
/// dropped.
class Expected {
 public:
  explicit Expected(const attnc_tensor& actual)
      : actual_(actual),
        dense_(attnc_bhsd(nullptr, ATTNC_F32, actual.shape[0], actual.shape[1], actual.shape[2],
                          actual.shape[3])),
        values_(dense_.shape[0] * dense_.strides[0]) {}

  void add(const Index& n, double value) {
    if (!values_.empty()) values_[index_of(dense_, n[0], n[1], n[2], n[3])] += value;
  }

  void add_row(const Index& n, double factor, std::span<const double> row) {
    if (!values_.empty())
      add_multiple(std::span(values_).subspan(index_of(dense_, n[0], n[1], n[2], 0)), factor, row);
  }

  void compare(Distance& distance) const {
    for (int64_t n = 0; n < std::ssize(values_); ++n) {
      const auto along = [&](int axis) { return n / dense_.strides[axis] % dense_.shape[axis]; };
      distance.add(at(actual_, along(0), along(1), along(2), along(3)), values_[n]);
    }
  }

 private:
  attnc_tensor actual_, dense_;
  std::vector<double> values_;
};

struct Totals {
  void add_row(int64_t b, int64_t h, int64_t i) {
    const Head head(a, b, h);
    const Row row = attend(a, spec, b, h, i);
    const std::vector<double> query = head.by_query(a.q, i);
    const std::vector<double> d_out = head.by_query(g.d_out, i);
    const double d_lse = g.d_lse.data ? at(g.d_lse, head.query(i)) : 0;
    // A row that sees no key gives zeros whatever the inputs are, so its d_out has no effect.
    const bool sees = std::ranges::any_of(row.softmax, [](double weight) { return weight != 0; });
    const double shared = d_lse - (sees ? dot(d_out, row.output) : 0);
    if (row.sink_weight != 0) sinks.add({0, 0, 0, h}, row.sink_weight * shared);

    std::vector<double> stored;
    for (int64_t j = 0; j < head.kv_length(); ++j) {
      if (row.softmax[j] == 0) continue;
      head.by_key(a.v, {}, j, stored);
      const double d_weight = dot(d_out, stored);
      const double d_logit = (row.weights[j] * d_weight) + (row.softmax[j] * shared);
      mask.add(head.pair(i, j), d_logit);
      if (!spec.score.empty()) add_to_params(row.positions[j], d_logit);
      v.add_row(head.key(j), row.weights[j], d_out);
      head.by_key(a.k, {}, j, stored);
      q.add_row(head.query(i), d_logit * row.slopes[j], stored);
      k.add_row(head.key(j), d_logit * row.slopes[j], query);
    }
  }

  void add_to_params(const Position& at, double d_logit) {
    for (auto& [param, elements, expected] : params) {
      for (int64_t n = 0; n < elements; ++n)
        expected.add({0, 0, 0, n}, d_logit * slope_by_param(spec, a.params, at, param, n));
    }
  }

  struct OfParam {
    int param;
    int64_t elements;
    Expected expected;
  };

  const attnc_attention_args& a;
  const attnc_gradient_args& g;
  const dsl::Spec& spec;
  Expected q{g.d_q}, k{g.d_k}, v{g.d_v}, mask{g.d_mask};
  Expected sinks{attnc_bhsd(g.d_sinks, ATTNC_F32, 1, 1, 1, g.d_sinks ? a.q.shape[1] : 0)};
  std::vector<OfParam> params;
};

}  // namespace

Distance compare_gradients(const attnc_attention_args& args, const attnc_gradient_args& gradients,
                           const dsl::Spec& spec) {
  Totals totals = {args, gradients, spec};
  for (const auto [name, data] : std::span(gradients.d_params, gradients.d_param_count)) {
    const auto param = static_cast<int>(std::ranges::find(spec.params, name, &dsl::Param::name) -
                                        spec.params.begin());
    const int64_t elements = elements_of(spec, args.params, param);
    totals.params.push_back(
        {param, elements, Expected(attnc_bhsd(data, ATTNC_F32, 1, 1, 1, elements))});
  }
  for (int64_t b = 0; b < sequence_count(args); ++b) {
    for (int64_t h = 0; h < args.q.shape[1]; ++h) {
      for (int64_t i = 0; i < Head(args, b, h).q_length(); ++i) totals.add_row(b, h, i);
    }
  }
  Distance distance;
  for (const Expected* each : {&totals.q, &totals.k, &totals.v, &totals.mask, &totals.sinks})
    each->compare(distance);
  for (const auto& each : totals.params) each.expected.compare(distance);
  return distance;
}

}  // namespace attnc::reference
