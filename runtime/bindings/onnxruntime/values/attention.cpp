#include "runtime/bindings/onnxruntime/values/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/bindings/onnxruntime/values/product.h"

namespace attnc::ort {
namespace {

/// Chooses how many of the matrices count as the heads of one sequence. Any divisor is right, and
/// this one lets the most tensors be read in place.
int64_t heads_among(const Scores& s) {
  const Shape lead = leading(s.q);
  const int64_t count = size_of(lead);
  if (lead.size() == 2) return lead[1];
  if (s.q.size() == 0) return 1;
  if (const auto* const product = s.q.source<Projected>()) {
    const int64_t tokens = s.q.storage->size / product->weight.extent(1);
    const int64_t batch = tokens / s.q.extent(-2);
    if (batch > 0 && count % batch == 0) return count / batch;
  }
  std::vector<const Tensor*> tensors = {&s.q, &s.k};
  for (const Term& term : s.terms) tensors.push_back(&term.values);
  for (const Tensor* tensor : tensors) {
    const List<Run> runs = tensor->layout.runs(0, std::ssize(lead));
    if (runs.size() > 1) return count / runs.front().extent;
  }
  return count;
}

/// How many times in a row each head is repeated, as exporters do to the heads of grouped keys.
int64_t repeats_of_heads(const Tensor& t) {
  const List<Run> runs = t.layout.runs(1);
  return !runs.empty() && runs.back().stride == 0 ? runs.back().extent : 1;
}

Tensor one_of_each_group(const Tensor& t, int64_t group) {
  if (group == 1) return t;
  const Shape& n = t.shape();
  return t.reshaped({n[0], n[1] / group, group, n[2], n[3]})
      .sliced(2, 0, 1)
      .reshaped({n[0], n[1] / group, n[2], n[3]});
}

}  // namespace

Attention::Attention(Scores given, Tensor values, Band band, std::optional<Tensor> sinks)
    : scores(std::move(given)),
      v(std::move(values)),
      band(std::move(band)),
      sinks(std::move(sinks)) {
  const Shape& q = scores.q.shape();
  const Shape& k = scores.k.shape();
  require(q.size() == 4 && k.size() == 4 && v.rank() == 4 && q[0] == k[0] && q[3] == k[3] &&
              (k[1] == 0 ? q[1] == 0 : q[1] % k[1] == 0) &&
              std::equal(k.begin(), k.end() - 1, v.shape().begin()),
          "queries of shape {}, keys of {} and values of {} do not go together", q, k, v.shape());
  require(!this->sinks || this->sinks->size() == q[1], "there must be a sink for each of {} heads",
          q[1]);
  scores.scale *= std::exchange(scores.q.factor, 1.0f) * std::exchange(scores.k.factor, 1.0f);
  for (Term& term : scores.terms) term.values = term.values.expanded(scores.shape());
  const int64_t group = repeats_of_heads(scores.k);
  if (group != repeats_of_heads(v)) return;
  scores.k = one_of_each_group(scores.k, group);
  v = one_of_each_group(v, group);
}

Layout Attention::layout() const {
  const Shape n = shape();
  return Layout({n[0], n[2], n[1], n[3]}).transposed({0, 2, 1, 3});
}

Tensor Attention::result() const {
  const auto pending = std::make_shared<Attention>(*this);
  pending->v.factor = 1;
  return Tensor::pending(pending, v.type, shape()).with(layout()).scaled(v.factor);
}

template <class Use>
void Attention::with_arguments(Use use) const {
  Scores s = scores.fit() ? scores : Scores::given(scores.stored(), v.type);
  s.q = s.q.with_dense_rows();
  s.k = s.k.sliced(1, 0, v.extent(1)).with_dense_rows();
  const Masking masking(s.terms, band, s.shape(), [&] { return s.bound(); });
  const std::optional mask = masking.band_suffices() ? std::nullopt : std::optional(masking.mask());
  const std::optional floats = sinks ? std::optional(sinks->as_floats()) : std::nullopt;
  const Band& narrow = masking.band();

  AttentionArgs args;
  args.q = s.q.view();
  args.k = s.k.view();
  args.has_scale = 1;
  args.scale = s.scale;
  args.softcap = s.softcap;
  args.causal = narrow.right == 0;
  args.has_window = narrow.left >= 0 || narrow.right > 0;
  if (args.has_window) {
    args.window_left = narrow.left;
    args.window_right = narrow.right;
  }
  args.q_offsets = narrow.offsets.data();
  args.kv_lengths = narrow.lengths.data();
  if (mask) args.mask = mask->view();
  if (floats) args.sinks = reinterpret_cast<const float*>(floats->data());
  use(args);
}

void Attention::write_to(const Tensor& out) const {
  if (out.size() == 0) return;
  const Tensor values = v.with_dense_rows();
  with_arguments([&](AttentionArgs& args) {
    for (int64_t first = 0; first < v.extent(3); first += kMaxHeadDim) {
      const int64_t count = std::min(v.extent(3) - first, kMaxHeadDim);
      args.v = values.sliced(3, first, count).view();
      args.out = out.sliced(3, first, count).view();
      const Plan plan(args, current_options());
      const size_t bytes = plan.workspace_size();
      plan.run(args, allocate(bytes).get(), bytes);
    }
  });
}

void Attention::write(void* to) const { write_to(Tensor::at(to, v.type, shape()).with(layout())); }

void Attention::write_by_head(void* to) const { write_to(Tensor::at(to, v.type, shape())); }

void Attention::write_weights(void* to) const {
  const Tensor weights = Tensor::at(to, v.type, scores.shape());
  if (weights.size() == 0) return;
  WeightsArgs selection;
  selection.weights = weights.view();
  with_arguments(
      [&](const AttentionArgs& args) { attention_weights(args, selection, current_options()); });
}

Tensor Attention::logits() const {
  Tensor all = scores.stored();
  const Rows rows(all);
  for (int64_t r = 0; r < rows.count(); ++r) {
    const int64_t query = r % all.extent(2);
    const Keys seen = band.seen_by(r / (all.extent(1) * all.extent(2)), query, query);
    auto* const row = reinterpret_cast<float*>(rows[r]);
    std::fill(row, row + std::min(seen.begin, rows.width()), -INFINITY);
    std::fill(row + std::max<int64_t>(seen.end, 0), row + rows.width(), -INFINITY);
  }
  return all;
}

Tensor weighted_sum(const Scores& scores, const Tensor& values) {
  const Shape lead = broadcast(leading(scores.q), leading(values));
  const int64_t queries = scores.q.extent(-2);
  const int64_t keys = scores.k.extent(-2);
  const Scores all = scores.expanded(joined(lead, {queries, keys}));
  const int64_t heads = std::max<int64_t>(heads_among(all), 1);
  const int64_t batch = size_of(lead) / heads;
  const Shape matrix = {values.extent(-2), values.extent(-1)};
  const Attention attention(
      all.reshaped({batch, heads, queries, keys}),
      values.expanded(joined(lead, matrix)).reshaped(joined({batch, heads}, matrix)),
      Band(batch, keys, keys - queries));
  return attention.result().reshaped(joined(lead, {queries, matrix[1]}));
}

}  // namespace attnc::ort
