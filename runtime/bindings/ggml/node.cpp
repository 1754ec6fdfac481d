#include "runtime/bindings/ggml/node.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <utility>

namespace attnc::ggml {
namespace {

constexpr int64_t kMaxHeadDim = 576;

/// The places of a node's sources.
enum Source : uint8_t { kQueries, kKeys, kValues, kMask, kSinks, kRows, kSourceCount };

struct Settings {
  explicit Settings(const ggml_tensor& node)
      : scale(std::bit_cast<float>(node.op_params[0])),
        max_bias(std::bit_cast<float>(node.op_params[1])),
        softcap(std::abs(std::bit_cast<float>(node.op_params[2]))) {}

  float scale, max_bias, softcap;
};

attnc_dtype type_of(const ggml_tensor& t) {
  switch (t.type) {
    case GGML_TYPE_F32: return ATTNC_F32;
    case GGML_TYPE_F16: return ATTNC_F16;
    case GGML_TYPE_BF16: return ATTNC_BF16;
    case GGML_TYPE_Q8_0: return ATTNC_Q8_0;
    case GGML_TYPE_Q4_0: return ATTNC_Q4_0;
    default: return ATTNC_NONE;
  }
}

/// What attnc's strides count.
size_t unit_of(const ggml_tensor& t) {
  return ggml_is_quantized(t.type) ? 1 : ggml_type_size(t.type);
}

bool has_view(const ggml_tensor& t) {
  return type_of(t) != ATTNC_NONE && t.nb[0] == ggml_type_size(t.type) &&
         std::ranges::all_of(t.nb, [&](size_t stride) { return stride % unit_of(t) == 0; });
}

/// ggml lists its axes from the innermost, and attnc from the outermost.
attnc_tensor view_of(const ggml_tensor& t) {
  const auto stride = [&](int axis) { return static_cast<int64_t>(t.nb[axis] / unit_of(t)); };
  return {t.data,
          type_of(t),
          {t.ne[3], t.ne[2], t.ne[1], t.ne[0]},
          {stride(3), stride(2), stride(1), 1}};
}

void swap_axes(attnc_tensor& t, int a, int b) {
  std::swap(t.shape[a], t.shape[b]);
  std::swap(t.strides[a], t.strides[b]);
}

}  // namespace

bool is_expressible(const ggml_tensor& node) {
  if (node.op != GGML_OP_FLASH_ATTN_EXT || node.type != GGML_TYPE_F32) return false;
  // A later ggml may give the node further sources or settings, which must not be ignored. The
  // fourth and fifth settings only permit less precision and promise a sparse mask.
  const auto is_set = [](auto value) { return value != decltype(value){}; };
  if (std::ranges::any_of(std::span(node.src).subspan(kSourceCount), is_set) ||
      std::ranges::any_of(std::span(node.op_params).subspan(5), is_set))
    return false;
  const ggml_tensor& q = *node.src[kQueries];
  const ggml_tensor& k = *node.src[kKeys];
  const ggml_tensor& v = *node.src[kValues];
  const ggml_tensor* const mask = node.src[kMask];
  // ggml repeats a mask along an axis that is too short, and attnc only broadcasts one.
  const auto broadcasts = [&](int axis) {
    return mask->ne[axis] == 1 || mask->ne[axis] == q.ne[axis];
  };
  const Settings s(node);
  return q.type == GGML_TYPE_F32 && has_view(q) && has_view(k) && has_view(v) && has_view(node) &&
         std::max(k.ne[0], v.ne[0]) <= kMaxHeadDim && k.ne[1] == v.ne[1] && k.ne[2] == v.ne[2] &&
         std::isfinite(s.scale) && s.max_bias <= 100 &&
         (s.softcap == 0 || (std::isnormal(s.softcap) && s.softcap <= 1e30f)) &&
         (!mask || (mask->type == GGML_TYPE_F16 && broadcasts(2) && broadcasts(3) &&
                    mask->ne[1] >= q.ne[1] && (node.src[kRows] || mask->ne[0] >= k.ne[1])));
}

const AttentionArgs& Arguments::of(const ggml_tensor& node) {
  const Settings settings(node);
  args_ = {};
  args_.q = view_of(*node.src[kQueries]);
  args_.k = view_of(*node.src[kKeys]);
  args_.v = view_of(*node.src[kValues]);
  args_.out = view_of(node);
  swap_axes(args_.out, 1, 2);
  args_.has_scale = 1;
  args_.scale = settings.scale;
  args_.softcap = settings.softcap;
  if (const ggml_tensor* sinks = node.src[kSinks])
    args_.sinks = static_cast<const float*>(sinks->data);
  if (const ggml_tensor* mask = node.src[kMask]) {
    args_.mask = view_of(*mask);
    args_.mask.shape[2] = args_.q.shape[2];
    if (!node.src[kRows]) args_.mask.shape[3] = args_.k.shape[2];
    if (settings.max_bias > 0) set_slopes(settings.max_bias);
    set_lengths(*mask);
  }
  if (const ggml_tensor* rows = node.src[kRows]) set_pages(*rows);
  return args_;
}

// These are ALiBi's. The heads past a power of two take the slopes that lie between the others'.
void Arguments::set_slopes(float max_bias) {
  slopes_.resize(args_.q.shape[1]);
  const size_t power = std::bit_floor(slopes_.size());
  for (size_t h = 0; h < slopes_.size(); ++h) {
    const float place =
        h < power ? static_cast<float>(h + 1) : static_cast<float>(h - power) + 0.5f;
    slopes_[h] = std::exp2(-max_bias * place / static_cast<float>(power));
  }
  args_.mask_slopes = slopes_.data();
}

// llama.cpp pads a cache to a multiple of 256 keys, and hides those. With the true lengths they are
// not even prefetched.
void Arguments::set_lengths(const ggml_tensor& mask) {
  constexpr uint16_t kMinusInfinity = 0xFC00;
  const attnc_tensor& m = args_.mask;
  lengths_.assign(args_.q.shape[0], 0);
  for (size_t b = 0; b < lengths_.size(); ++b) {
    for (int64_t n = m.shape[1] * m.shape[2]; n-- > 0;) {
      const uint16_t* const row = static_cast<const uint16_t*>(m.data) +
                                  (static_cast<int64_t>(b) % mask.ne[3] * m.strides[0]) +
                                  (n / m.shape[2] * m.strides[1]) + (n % m.shape[2] * m.strides[2]);
      auto end = static_cast<int32_t>(m.shape[3]);
      while (end > lengths_[b] && row[end - 1] == kMinusInfinity) --end;
      lengths_[b] = end;
    }
  }
  args_.kv_lengths = lengths_.data();
}

// A list of rows is a page table whose pages hold one key each. The mask hides the list's padding,
// so any of the sequence's own rows can stand there.
void Arguments::set_pages(const ggml_tensor& rows) {
  const auto* const listed = static_cast<const int32_t*>(rows.data);
  pages_.assign(listed, listed + (rows.ne[0] * rows.ne[1]));
  const auto is_padding = [](int32_t row) { return row < 0; };
  for (int64_t b = 0; b < rows.ne[1]; ++b) {
    const std::span list = std::span(pages_).subspan(b * rows.ne[0], lengths_[b]);
    const auto own = std::ranges::find_if_not(list, is_padding);
    std::ranges::replace_if(list, is_padding, own == list.end() ? 0 : int32_t{*own});
  }
  swap_axes(args_.k, 0, 2);
  swap_axes(args_.v, 0, 2);
  args_.page_table = pages_.data();
  args_.pages_per_sequence = rows.ne[0];
}

}  // namespace attnc::ggml
