// ONNX's own Attention.
#include <algorithm>
#include <cmath>

#include "runtime/bindings/onnxruntime/operators/fused.h"
#include "runtime/bindings/onnxruntime/values/attention.h"

namespace attnc::ort {
namespace {

class StandardAttention {
 public:
  explicit StandardAttention(const Node& node)
      : heads_(node.integer("q_num_heads", 0)),
        kv_heads_(node.integer("kv_num_heads", 0)),
        left_(node.integer("left_window_size", -1)),
        right_(node.integer("is_causal", 0) != 0 ? 0 : node.integer("right_window_size", -1)),
        stage_(node.integer("qk_matmul_output_mode", kProduct)),
        scale_(node.real("scale")),
        softcap_(node.real("softcap").value_or(0)) {
    require_understood(node,
                       {.version = 25,
                        .inputs = 7,
                        .outputs = 4,
                        .attributes = {"is_causal", "q_num_heads", "kv_num_heads", "scale",
                                       "softcap", "softmax_precision", "qk_matmul_output_mode",
                                       "left_window_size", "right_window_size"}},
                       {kK, kV, kPastK, kPastV});
    const Value* const mask = node.input(kMask);
    require(!mask || mask->type == kBool || is_real(mask->type),
            "its mask is neither boolean nor real");
    require(!node.input(kLengths) || !node.input(kPastK),
            "it has both nonpad_kv_seqlen and a past");
    require(kProduct <= stage_ && stage_ <= kWeights, "attnc lacks its qk_matmul_output_mode");
    require(-1 <= std::min(left_, right_) && std::max(left_, right_) <= INT32_MAX,
            "a side of its window is out of range");
  }

  void operator()(const Frame& frame) const {
    const Tensor q = split_heads(frame.tensor(kQ), heads_);
    const Tensor k = with_past(frame, kPastK, split_heads(frame.tensor(kK), kv_heads_), 1);
    const Tensor v = with_past(frame, kPastV, split_heads(frame.tensor(kV), kv_heads_), 2);
    Scores scores = scores_of(q, k, scale_, softcap_);
    if (const Tensor* const mask = frame.find(kMask)) scores.terms = {term_of(*mask, k.extent(2))};
    const Attention attention(scores, v, band_of(frame, q, k));
    frame.set(frame.tensor(kQ).rank() == 3 ? join_heads(attention.result()) : attention.result());
    if (frame.wants(3)) write_stage(attention, frame.make(3, q.type, attention.scores.shape()));
  }

 private:
  enum Input : uint8_t { kQ, kK, kV, kMask, kPastK, kPastV, kLengths };
  enum Stage : uint8_t { kProduct, kCapped, kMasked, kWeights };

  /// A mask that is too short hides the keys past its end.
  static Term term_of(Tensor mask, int64_t keys) {
    const bool is_boolean = mask.type == kBool;
    if (mask.rank() > 0 && mask.extent(-1) < keys) {
      Shape shape = mask.shape();
      shape.back() = keys;
      const Tensor whole =
          tensor_of({is_boolean ? 0 : -HUGE_VALL}, mask.type, {}).expanded(shape).copied();
      copy(mask, whole.sliced(-1, 0, mask.extent(-1)));
      mask = whole;
    }
    return is_boolean ? Term{mask, -INFINITY} : Term{mask};
  }

  Band band_of(const Frame& frame, const Tensor& q, const Tensor& k) const {
    Band band(q.extent(0), k.extent(2), frame.find(kPastK) ? frame.tensor(kPastK).extent(2) : 0);
    band.left = left_;
    band.right = right_;
    if (!frame.find(kLengths)) return band;
    const Shape lengths = frame.integers(kLengths);
    require(lengths.size() == band.lengths.size(), "nonpad_kv_seqlen has {} entries, not {}",
            lengths.size(), band.lengths.size());
    for (size_t b = 0; b < lengths.size(); ++b) {
      require(0 <= lengths[b] && lengths[b] <= k.extent(2),
              "nonpad_kv_seqlen has {}, but there are {} keys", lengths[b], k.extent(2));
      band.lengths[b] = static_cast<int32_t>(lengths[b]);
      band.offsets[b] = static_cast<int32_t>(lengths[b] - q.extent(2));
    }
    return band;
  }

  void write_stage(const Attention& attention, const Tensor& out) const {
    if (stage_ == kWeights) {
      attention.write_weights(out.data());
      return;
    }
    Scores unmasked = attention.scores;
    unmasked.terms.clear();
    if (stage_ == kProduct) unmasked.softcap = 0;
    copy(stage_ == kMasked ? attention.logits() : unmasked.stored(), out);
  }

  int64_t heads_, kv_heads_, left_, right_, stage_;
  std::optional<float> scale_;
  float softcap_;
};

}  // namespace

Step standard_attention(const Node& node) { return StandardAttention(node); }

}  // namespace attnc::ort
