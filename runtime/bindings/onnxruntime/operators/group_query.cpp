// Microsoft's GroupQueryAttention, whose cache has room to spare and may be updated in place.
#include <algorithm>
#include <cstring>

#include "runtime/bindings/onnxruntime/operators/fused.h"
#include "runtime/bindings/onnxruntime/values/attention.h"

namespace attnc::ort {
namespace {

class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(const Node& node)
      : heads_(node.integer("num_heads", 0)),
        kv_heads_(node.integer("kv_num_heads", 0)),
        window_(node.integer("local_window_size", -1)),
        causal_(node.integer("causal", 1) != 0),
        rotates_(node.integer("do_rotary", 0) == 1),
        interleaved_(node.integer("rotary_interleaved", 0) == 1),
        smooth_(node.integer("smooth_softmax", 0) == 1),
        scale_(node.real("scale")),
        softcap_(node.real("softcap").value_or(0)) {
    for (const char* const name : {"k_quant_type", "v_quant_type"})
      require(node.text(name).value_or("NONE") == "NONE", "attnc lacks its quantised cache");
    // The epsilons belong to inputs that are refused.
    require_understood(
        node,
        {.version = 1,
         .inputs = 12,
         .outputs = 3,
         .attributes = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size",
                        "causal", "do_rotary", "rotary_interleaved", "smooth_softmax",
                        "k_quant_type", "v_quant_type", "qk_norm_epsilon", "q_norm_epsilon",
                        "k_norm_epsilon"},
         .zeros = {"qk_output", "sliding_window_cache", "kv_cache_bit_width"}},
        {kK, kV, kPastK, kPastV, kCos, kSin, kBias, kSinks});
    require(heads_ > 0 && kv_heads_ > 0 && heads_ % kv_heads_ == 0, "its heads do not form groups");
    require(window_ == -1 || (causal_ && 0 < window_ && window_ <= INT32_MAX),
            "its local_window_size is out of range");
    if (scale_ == 0) scale_.reset();
  }

  void operator()(const Frame& frame) const {
    auto [q, k, v] = heads_in(frame);
    const int64_t total = frame.integers(kTotal).at(0);
    const int64_t room = std::max(total, frame.find(kPastK) ? frame.tensor(kPastK).extent(2) : 0);
    const Band band = band_of(frame, q, total);
    if (rotates_) {
      const Shape positions = positions_of(frame, band, q.extent(2), total);
      q = rotated(q, positions, frame);
      k = rotated(k, positions, frame);
    }
    k = appended(frame, kPastK, k, band, q.extent(2), room);
    v = appended(frame, kPastV, v, band, q.extent(2), room);

    const int64_t used = band.lengths.empty() ? 0 : std::ranges::max(band.lengths);
    Scores scores = scores_of(q, k.sliced(2, 0, used), scale_, softcap_);
    if (frame.find(kBias)) scores.terms = {{frame.tensor(kBias).sliced(3, 0, used)}};
    std::optional<Tensor> sinks;
    if (smooth_) sinks = tensor_of({0}, kF32, {}).expanded({heads_});
    if (frame.find(kSinks)) sinks = frame.tensor(kSinks);
    frame.set(join_heads(Attention(scores, v.sliced(2, 0, used), band, sinks).result()));
  }

 private:
  enum Input : uint8_t {
    kQ,
    kK,
    kV,
    kPastK,
    kPastV,
    kLastKeys,
    kTotal,
    kCos,
    kSin,
    kPositions,
    kBias,
    kSinks
  };

  std::array<Tensor, 3> heads_in(const Frame& frame) const {
    if (frame.find(kK)) {
      return {split_heads(frame.tensor(kQ), heads_), split_heads(frame.tensor(kK), kv_heads_),
              split_heads(frame.tensor(kV), kv_heads_)};
    }
    const Tensor all = split_heads(frame.tensor(kQ), heads_ + (2 * kv_heads_));
    return {all.sliced(1, 0, heads_), all.sliced(1, heads_, kv_heads_),
            all.sliced(1, heads_ + kv_heads_, kv_heads_)};
  }

  /// A first prompt starts at 0, and may be padded on the right. Later tokens end their sequences.
  Band band_of(const Frame& frame, const Tensor& q, int64_t total) const {
    const Shape last_keys = frame.integers(kLastKeys);
    require(std::ssize(last_keys) == q.extent(0), "seqlens_k has {} entries, not {}",
            last_keys.size(), q.extent(0));
    Band band(q.extent(0), 0, 0);
    for (size_t b = 0; b < last_keys.size(); ++b) {
      const int64_t length = last_keys[b] + 1;
      const int64_t offset = q.extent(2) == total ? 0 : length - q.extent(2);
      require(length > 0 && offset >= 0, "seqlens_k has {}, which is too few for {} new tokens",
              last_keys[b], q.extent(2));
      band.lengths[b] = static_cast<int32_t>(length);
      band.offsets[b] = static_cast<int32_t>(offset);
    }
    band.left = window_ > 0 ? window_ - 1 : -1;
    band.right = causal_ ? 0 : -1;
    return band;
  }

  /// The result has a position for each token of each sequence.
  static Shape positions_of(const Frame& frame, const Band& band, int64_t tokens, int64_t total) {
    const Shape given = frame.find(kPositions) ? frame.integers(kPositions) : Shape();
    const bool is_first = tokens == total;
    Shape positions;
    for (const int32_t offset : band.offsets) {
      for (int64_t i = 0; i < tokens; ++i) {
        if (given.empty()) {
          positions.push_back(offset + i);
        } else {
          positions.push_back(is_first ? given[0] + i : given.at(positions.size()));
        }
      }
    }
    return positions;
  }

  Tensor rotated(const Tensor& x, const Shape& positions, const Frame& frame) const {
    const Rows cosines(frame.tensor(kCos));
    const Rows sines(frame.tensor(kSin));
    const int64_t pairs = cosines.width();
    require(frame.shape(kCos) == frame.shape(kSin) && 2 * pairs <= x.extent(3),
            "cos_cache and sin_cache do not suit heads of {}", x.extent(3));
    if (x.size() == 0) return x;
    require(x.extent(0) * x.extent(2) == std::ssize(positions),
            "the keys are not as many as the queries");
    const auto [lowest, highest] = std::ranges::minmax(positions);
    require(0 <= lowest && highest < cosines.count(), "cos_cache has no row for position {}",
            lowest < 0 ? lowest : highest);

    const int64_t heads = x.extent(1);
    const Tensor by_token = x.swapped(1, 2);
    const Tensor result = Tensor::allocated(x.type, by_token.shape());
    const Rows from(by_token);
    const Rows to(result);
    const auto rotate = [&](int64_t begin, int64_t end) {
      std::vector<float> cos(pairs);
      std::vector<float> sin(pairs);
      std::vector<float> row(from.width());
      for (int64_t r = begin * heads; r < end * heads; ++r) {
        if (r % heads == 0) {
          cosines.load(positions[r / heads], cos.data());
          sines.load(positions[r / heads], sin.data());
        }
        from.load(r, row.data());
        interleaved_ ? turn<2>(row.data(), &row[1], cos, sin)
                     : turn<1>(row.data(), &row[pairs], cos, sin);
        to.store(r, row.data());
      }
    };
    in_parallel(std::ssize(positions), heads * from.width(), rotate);
    return result.swapped(1, 2);
  }

  template <size_t kStride>
  static void turn(float* first, float* second, const std::vector<float>& cos,
                   const std::vector<float>& sin) {
    for (size_t i = 0; i < cos.size(); ++i) {
      const float a = first[i * kStride];
      const float b = second[i * kStride];
      first[i * kStride] = (a * cos[i]) - (b * sin[i]);
      second[i * kStride] = (b * cos[i]) + (a * sin[i]);
    }
  }

  /// If the caller has bound the past's memory to the present, only the new tokens are written.
  static Tensor appended(const Frame& frame, Input past_input, const Tensor& fresh,
                         const Band& band, int64_t queries, int64_t room) {
    const Tensor* const past = frame.find(past_input);
    const int64_t count = fresh.extent(2);
    const Shape shape = {fresh.extent(0), fresh.extent(1), room, fresh.extent(3)};
    require(fresh.extent(0) == std::ssize(band.offsets), "the keys have another batch");
    Tensor present = frame.make(past_input == kPastK ? 1 : 2, fresh.type, shape);
    const bool in_place = past && past->shape() == shape && past->data() == present.data();
    const Tensor zero = tensor_of(List<Number>(shape[3]), fresh.type, {shape[3]});
    for (int64_t b = 0; b < shape[0]; ++b) {
      const auto tokens = [&](const Tensor& t, int64_t from, int64_t to) {
        return t.sliced(0, b, 1).sliced(2, from, to - from);
      };
      const int64_t end = band.offsets[b] + queries;
      const int64_t old = end - count;
      require(
          0 <= old && old <= (past ? past->extent(2) : 0) && band.lengths[b] <= end && end <= room,
          "seqlens_k has {}, which does not suit the cache", band.lengths[b] - 1);
      copy(tokens(fresh, 0, count), tokens(present, old, end));
      if (in_place) continue;
      if (past) copy(tokens(*past, 0, old), tokens(present, 0, old));
      const Tensor rest = tokens(present, end, room);
      copy(zero.expanded(rest.shape()), rest);
    }
    return present;
  }

  int64_t heads_, kv_heads_, window_;
  bool causal_, rotates_, interleaved_, smooth_;
  std::optional<float> scale_;
  float softcap_;
};

}  // namespace

Step group_query_attention(const Node& node) { return GroupQueryAttention(node); }

}  // namespace attnc::ort
