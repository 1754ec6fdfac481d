#include "runtime/bindings/onnxruntime/values/scores.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/bindings/onnxruntime/values/product.h"

namespace attnc::ort {
namespace {

/// Takes a tensor's factor out of it.
float take_factor(Tensor& tensor) { return std::exchange(tensor.factor, 1.0f); }

}  // namespace

Shape leading(const Tensor& tensor) {
  require(tensor.rank() >= 2, "attention cannot take a tensor of shape {}", tensor.shape());
  return {tensor.shape().begin(), tensor.shape().end() - 2};
}

float longest_row(const Tensor& tensor) {
  const Rows rows(tensor);
  std::vector<float> squares(rows.count());
  in_parallel(rows.count(), rows.width(), [&](int64_t begin, int64_t end) {
    std::vector<float> row(rows.width());
    const float* const x = row.data();
    for (int64_t r = begin; r < end; ++r) {
      rows.load(r, row.data());
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t d = 0; d < rows.width(); ++d) sum += x[d] * x[d];
      squares[r] = std::isnan(sum) ? INFINITY : sum;
    }
  });
  return squares.empty() ? 0 : std::sqrt(std::ranges::max(squares));
}

Scores Scores::product(const Tensor& queries, const Tensor& transposed_keys) {
  const Shape both = broadcast(leading(queries), leading(transposed_keys));
  Scores s = {queries, transposed_keys.swapped(-2, -1)};
  require(s.q.extent(-1) == s.k.extent(-1), "{} cannot be multiplied by {}", queries.shape(),
          transposed_keys.shape());
  s.scale = take_factor(s.q) * take_factor(s.k);
  for (Tensor* t : {&s.q, &s.k}) *t = t->expanded(joined(both, {t->extent(-2), t->extent(-1)}));
  return s;
}

Scores Scores::given(const Tensor& scores, Type type) {
  const Tensor zero = tensor_of({0}, type, {});
  const auto zeros = [&](int64_t rows) {
    return zero.expanded(joined(leading(scores), {rows, 1}));
  };
  return {.q = zeros(scores.extent(-2)), .k = zeros(scores.extent(-1)), .terms = {{scores}}};
}

Scores Scores::expanded(const Shape& shape) const {
  if (shape == this->shape()) return *this;
  const Shape lead(shape.begin(), shape.end() - 2);
  Scores s = *this;
  s.q = q.expanded(joined(lead, {shape[lead.size()], q.extent(-1)}));
  s.k = k.expanded(joined(lead, {shape.back(), k.extent(-1)}));
  for (Term& term : s.terms) term.values = term.values.expanded(shape);
  return s;
}

Scores Scores::reshaped(const Shape& shape) const {
  const Shape own = this->shape();
  if (shape.size() < 2 || !std::equal(own.end() - 2, own.end(), shape.end() - 2))
    return given(stored().reshaped(shape), q.type);
  const Shape lead(shape.begin(), shape.end() - 2);
  Scores s = *this;
  for (Tensor* t : {&s.q, &s.k}) *t = t->reshaped(joined(lead, {t->extent(-2), t->extent(-1)}));
  for (Term& term : s.terms) term.values = term.values.reshaped(shape);
  return s;
}

Scores Scores::scaled(float by) const {
  const bool has_fill =
      std::ranges::any_of(terms, [](const Term& t) { return t.fill.has_value(); });
  Scores s = has_fill ? given(stored(), q.type) : *this;
  s.scale *= by;
  if (s.softcap != 0) s.softcap *= std::abs(by);
  for (Term& term : s.terms) term.values.factor *= by;
  return s;
}

Scores Scores::with_tanh() const {
  Scores s = *this;
  if (softcap == 0 && terms.empty()) {
    s.softcap = 1;
    return s;
  }
  const Tensor all = stored();
  auto* const first = reinterpret_cast<float*>(all.data());
  std::transform(first, first + all.size(), first, [](float x) { return std::tanh(x); });
  return given(all, q.type);
}

Scores Scores::with(Term term) const {
  const Shape both = broadcast(shape(), term.values.shape());
  Scores s = expanded(both);
  term.values = term.values.expanded(both);
  s.terms.push_back(std::move(term));
  return s;
}

bool Scores::fit() const {
  return q.extent(-1) > 0 && q.extent(-1) <= kMaxHeadDim && std::isfinite(scale) &&
         (softcap == 0 || (std::isnormal(softcap) && softcap <= 1e30f));
}

float Scores::bound() const {
  return softcap > 0 ? softcap : std::abs(scale) * longest_row(q) * longest_row(k);
}

Tensor Scores::stored() const {
  Tensor result = Tensor::allocated(kF32, shape());
  if (result.size() == 0) return result;
  const int64_t heads = size_of(leading(q));
  const int64_t group = heads / size_of(leading(k));
  const auto by_head = [](const Tensor& t) {
    return t.reshaped({size_of(leading(t)), t.extent(-2), t.extent(-1)});
  };
  const Tensor queries = by_head(q).as_floats();
  const Tensor keys = by_head(k).swapped(1, 2);
  for (int64_t h = 0; h < heads; ++h) {
    const Tensor matrix = keys.sliced(0, h / group, 1).reshaped({keys.extent(1), keys.extent(2)});
    Projected(queries.sliced(0, h, 1), matrix, {}).write(by_head(result).sliced(0, h, 1).data());
  }

  const Rows rows(result);
  const TermRows masks(terms);
  in_parallel(rows.count(), rows.width(), [&](int64_t begin, int64_t end) {
    std::vector<float> mask(rows.width());
    std::vector<float> scratch;
    for (int64_t r = begin; r < end; ++r) {
      masks.load(r, mask, scratch);
      const std::span row(reinterpret_cast<float*>(rows[r]), mask.size());
      std::ranges::transform(row, mask, row.begin(), [&](float product, float added) {
        const float score = product * scale;
        return (softcap == 0 ? score : softcap * std::tanh(score / softcap)) + added;
      });
    }
  });
  return result;
}

}  // namespace attnc::ort
