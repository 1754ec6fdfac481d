#include "runtime/cpu/forward/kept_values.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/base/tensor.h"

namespace attnc::runtime {

KeptValues::KeptValues(Arena& arena, const Selection& selection)
    : backend_(selection.backend),
      width_(selection.signature.value_dim),
      table_(arena.take<const void*>(abi::kMaxKeyBlock)),
      weights_(arena.take<float>(abi::kFewRows, abi::kScoreStride)),
      rescale_(arena.take<float>(abi::kFewRows)),
      scales_(arena.take<float>(abi::kMaxKeyBlock)),
      zeros_(arena.take<float>(width_)) {}

void KeptValues::begin(const attnc_tensor& values) {
  std::fill_n(zeros_, width_, 0.0f);
  has_scales_ = values.dtype == ATTNC_I8;
  const auto offset = reinterpret_cast<uintptr_t>(values.data) % Lookahead::kLine;
  int64_t alignment = std::gcd(Lookahead::kLine, static_cast<int64_t>(offset));
  for (const Axis axis : {kBatch, kHead, kRow})
    alignment = std::gcd(alignment, broadcast(values).strides[axis] * element_size(values.dtype));
  reach_ = row_bytes(values) + Lookahead::kLine - alignment;
}

void KeptValues::hold(const Tile& tile, std::span<const int32_t> kept, const float* weights,
                      const float* rescale, const abi::Operand& values) {
  rows_ = tile.rows;
  keys_ = tile.keys;
  const int64_t count = count_ = std::ssize(kept);
  // Even with no keys, the product must run to rescale the output.
  padded_count_ = backend_.padded(std::max<int64_t>(count_, 1));
  const auto pick = [&]<class T>(const T* from, T* to, T padding) {
    if (count_ == keys_.size()) {
      std::copy_n(from, count_, to);
    } else {
#pragma GCC unroll 4
      for (int64_t n = 0; n < count; ++n) to[n] = from[kept[n]];
    }
    std::fill(to + count_, to + padded_count_, padding);
  };
  pick(values.rows, table_, static_cast<const void*>(zeros_));
  if (has_scales_) pick(values.scales, scales_, 0.0f);
  for (int64_t r = 0; r < rows_.size(); ++r)
    pick(weights + (r * abi::kScoreStride), weights_ + (r * abi::kScoreStride), 0.0f);
  std::copy_n(rescale, rows_.size(), rescale_);
}

abi::WeightedSumArgs KeptValues::release() {
  return {.weights = weights_,
          .values = {.rows = table_, .scales = scales_},
          .rescale = rescale_,
          .rows = i32(std::exchange(rows_, {}).size()),
          .keys = i32(padded_count_),
          .dim = i32(width_)};
}

}  // namespace attnc::runtime
