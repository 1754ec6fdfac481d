// Microsoft's Attention and MultiHeadAttention, which differ in where their heads come from.
#include <algorithm>
#include <array>
#include <limits>

#include "runtime/bindings/onnxruntime/operators/fused.h"
#include "runtime/bindings/onnxruntime/values/attention.h"
#include "runtime/bindings/onnxruntime/values/product.h"

namespace attnc::ort {
namespace {

/// A list has the end of each sequence, and then perhaps the start of each.
Tensor mask_of_ends(const Shape& list, int64_t batch, int64_t keys) {
  const bool has_starts = std::ssize(list) == 2 * batch;
  require(std::ssize(list) == batch || has_starts || std::ssize(list) == (3 * batch) + 2,
          "a mask of {} entries does not suit a batch of {}", list.size(), batch);
  Tensor mask = Tensor::allocated(kBool, {batch, keys});
  auto* visible = reinterpret_cast<bool*>(mask.data());
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t start = has_starts ? list[batch + b] : 0;
    for (int64_t j = 0; j < keys; ++j) *visible++ = start <= j && j < list[b];
  }
  return mask;
}

/// ONNX Runtime never masks the last query, which shows if there are more new keys than queries.
Term future_of_all_but_the_last(int64_t queries, int64_t keys, int64_t past) {
  const Tensor mask = Tensor::allocated(kBool, {queries, keys});
  auto* is_future = reinterpret_cast<bool*>(mask.data());
  for (int64_t i = 0; i < queries; ++i) {
    for (int64_t j = 0; j < keys; ++j) *is_future++ = j > past + i && i + 1 < queries;
  }
  return {mask, std::numeric_limits<float>::lowest(), true};
}

class Heads {
 public:
  Heads(const Node& node, size_t mask)
      : count(node.integer("num_heads", 0)),
        mask_(mask),
        causal_(node.integer("unidirectional", 0) == 1),
        scale_(node.real("scale")),
        filter_(node.real("mask_filter_value").value_or(-10000)) {
    require(count > 0, "it has no heads");
    if (scale_ == 0) scale_.reset();
  }

  /// The first `past` keys come before the first query.
  Tensor attend(const Frame& frame, const std::array<Tensor, 3>& qkv, int64_t past) const {
    constexpr size_t kBias = 5;
    const auto& [q, k, v] = qkv;
    const int64_t batch = q.extent(0);
    const int64_t keys = k.extent(2);
    Scores scores = scores_of(q, k, scale_);
    if (const Tensor* const given = frame.find(mask_)) {
      const Tensor mask =
          given->rank() == 1 ? mask_of_ends(integers_in(*given), batch, keys) : *given;
      require(mask.rank() == 2 || mask.rank() == 3, "a mask cannot have the shape {}",
              mask.shape());
      const int64_t rows = mask.rank() == 3 ? mask.extent(1) : 1;
      // ONNX Runtime ignores a mask that has one column for all the keys.
      if (mask.rank() == 3 || mask.extent(1) == keys || mask.extent(1) != 1)
        scores.terms = {{mask.reshaped({mask.extent(0), 1, rows, mask.extent(-1)}), filter_}};
    }
    Band band(batch, keys, past);
    band.future_is_finite = true;
    if (causal_ && keys > past + q.extent(2)) {
      scores.terms.push_back(future_of_all_but_the_last(q.extent(2), keys, past));
    } else if (causal_) {
      band.right = 0;
    }
    if (frame.find(kBias)) scores.terms.push_back({frame.tensor(kBias)});
    return join_heads(Attention(scores, v, band).result());
  }

  int64_t count;

 private:
  size_t mask_;
  bool causal_;
  std::optional<float> scale_;
  float filter_;
};

/// Returns the widths of the queries, keys and values.
Shape widths_of(const Tensor& projected, const std::optional<Shape>& given) {
  Shape widths = given.value_or(Shape(3, projected.extent(-1) / 3));
  require(widths.size() == 3 && widths[0] + widths[1] + widths[2] == projected.extent(-1),
          "{} columns cannot be split into {}", projected.extent(-1), widths);
  return widths;
}

/// The cache is one tensor, of the keys and then the values.
void append_to_both(const Tensor* past, std::array<Tensor, 3>& qkv, const Frame& frame) {
  Shape shape = qkv[1].shape();
  if (past) shape[2] += past->extent(3);
  const Tensor present = frame.make(1, qkv[1].type, joined({2}, shape));
  for (const int64_t i : {0, 1}) {
    const auto half = [&](const Tensor& both) {
      require(both.rank() == 5 && both.extent(0) == 2, "a past cannot have the shape {}",
              both.shape());
      return both.sliced(0, i, 1).reshaped({both.shape().begin() + 1, both.shape().end()});
    };
    const std::optional old = past ? std::optional(half(*past)) : std::nullopt;
    concatenate_tokens(old ? &*old : nullptr, qkv.at(1 + i), half(present));
    qkv.at(1 + i) = half(present);
  }
}

}  // namespace

Step projecting_attention(const Node& node) {
  enum Input : uint8_t { kX, kWeight, kBias, kMask, kPast, kScoreBias };
  require_understood(node,
                     {.version = 1,
                      .inputs = 6,
                      .outputs = 2,
                      .attributes = {"num_heads", "unidirectional", "scale", "mask_filter_value",
                                     "qkv_hidden_sizes"},
                      .zeros = {"do_rotary", "rotary_embedding_dim", "past_present_share_buffer"}},
                     {kWeight, kBias, kPast, kScoreBias});
  return
      [heads = Heads(node, kMask), given = node.integers("qkv_hidden_sizes")](const Frame& frame) {
        Tensor all = project(frame.tensor(kX), frame.tensor(kWeight));
        if (frame.find(kBias)) all = with_bias(all, frame.tensor(kBias));
        const Shape widths = widths_of(all, given);
        std::array<Tensor, 3> qkv;
        for (int64_t i = 0, first = 0; i < 3; first += widths[i++])
          qkv.at(i) = split_heads(all.sliced(2, first, widths[i]), heads.count);
        const Tensor* const past = frame.find(kPast);
        if (past || frame.wants(1)) append_to_both(past, qkv, frame);
        frame.set(heads.attend(frame, qkv, past ? past->extent(3) : 0));
      };
}

Step multi_head_attention(const Node& node) {
  enum Input : uint8_t { kQ, kK, kV, kBias, kMask, kScoreBias, kPastK, kPastV };
  require_understood(node,
                     {.version = 1,
                      .inputs = 8,
                      .outputs = 3,
                      .attributes = {"num_heads", "unidirectional", "scale", "mask_filter_value"}},
                     {kK, kV, kBias, kScoreBias, kPastK, kPastV});
  require(node.input(kK) && node.input(kV), "attnc lacks its packed form");
  require(!node.input(kPastK) || node.output(1), "it has a past, but no present");
  return [heads = Heads(node, kMask)](const Frame& frame) {
    const Tensor* const bias = frame.find(kBias);
    std::array<Tensor, 3> qkv;
    for (const int64_t i : {kQ, kK, kV}) {
      Tensor x = frame.tensor(i);
      // Keys and values that are already split into heads have had their bias.
      if (bias && x.rank() == 3)
        x = with_bias(x, bias->sliced(0, i * frame.tensor(kQ).extent(-1), x.extent(2)));
      qkv.at(i) = split_heads(x, heads.count);
    }
    qkv[kK] = with_past(frame, kPastK, qkv[kK], 1);
    qkv[kV] = with_past(frame, kPastV, qkv[kV], 2);
    frame.set(heads.attend(frame, qkv, frame.find(kPastK) ? frame.tensor(kPastK).extent(2) : 0));
  };
}

}  // namespace attnc::ort
