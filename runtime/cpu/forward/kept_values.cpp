#include "runtime/cpu/forward/kept_values.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

constexpr int64_t kLine = abi::Lookahead::kLine;

// About so many lines are in flight. From half to twice as many were no faster.
constexpr int64_t kLeadLines = 96;

/// How many cache lines a row may touch, given the alignment that all of them share.
int64_t most_lines(const KeyRows& rows) {
  const uint64_t offsets = reinterpret_cast<uintptr_t>(rows.origin) | rows.head_stride |
                           rows.stride | rows.page_stride | kLine;
  return ceil_div(rows.bytes + kLine - (int64_t{1} << std::countr_zero(offsets)), kLine);
}

}  // namespace

KeptValues::KeptValues(Arena& arena, const Selection& selection)
    : selection_(selection), zeros_(arena.take<float>(selection.signature.value_dim)) {
  for (Copy& copy : copies_) {
    copy = {arena.take<uintptr_t>(abi::Lookahead::kMaxStreams, kListStride),
            arena.take<float>(abi::kFewRows, abi::kScoreStride), arena.take<float>(abi::kFewRows),
            arena.take<float>(abi::kMaxKeyBlock)};
  }
}

void KeptValues::begin(const KeyRows& values, const Partial& partial,
                       const abi::DecodeScratch& scratch) {
  waiting_ = {.dim = i32(selection_.signature.value_dim), .scratch = scratch};
  output_ = partial.values;
  std::fill_n(zeros_, waiting_.dim, 0.0f);
  has_scales_ = values.type == ATTNC_I8;
  lines_ = most_lines(values);
  lead_ = std::min(ceil_div(kLeadLines, lines_), kMostLead);
  const auto each =
      static_cast<uint64_t>(ceil_div(lines_, selection_.decode_values->blocking.streams));
  shift_ = i32(std::bit_width(each - 1));
}

void KeptValues::add(const Tile& tile, std::span<const int32_t> kept, const float* weights,
                     const float* rescale, const abi::Operand& values) {
  const Copy copy = copies_[1];
  const int64_t count = std::ssize(kept);
  // Even with no keys, the product must run to rescale the output.
  const int64_t padded = selection_.backend.padded(std::max<int64_t>(count, 1));
  const auto pick = [&]<class T>(const auto* from, T* to, T padding, auto change) {
    if (count == tile.keys.size()) {
      std::transform(from, from + count, to, change);
    } else {
#pragma GCC unroll 4
      for (int64_t n = 0; n < count; ++n) to[n] = change(from[kept[n]]);
    }
    std::fill(to + count, to + padded, padding);
  };
  pick(values.rows.table, copy.lists, reinterpret_cast<uintptr_t>(zeros_),
       [shift = values.rows.shift](const void* row) {
         return reinterpret_cast<uintptr_t>(row) + shift;
       });
  // Each stream takes its own lines of every row. The waiting tile's lists go on into these.
  const int64_t lead = std::min(lead_, count);
  for (int64_t s = 0; s < selection_.decode_values->blocking.streams; ++s) {
    const int64_t skip = std::clamp<int64_t>(lines_ - (1 << shift_), 0, s << shift_) * kLine;
    uintptr_t* const list = copy.lists + (s * kListStride);
    if (s > 0)
      std::transform(copy.lists, copy.lists + padded, list,
                     [skip](uintptr_t row) { return row + skip; });
    std::copy_n(list, lead, copies_[0].lists + (s * kListStride) + waiting_.keys);
  }
  if (has_scales_) pick(values.scales, copy.scales, 0.0f, std::identity());
  for (int64_t r = 0; r < tile.rows.size(); ++r) {
    pick(weights + (r * abi::kScoreStride), copy.weights + (r * abi::kScoreStride), 0.0f,
         std::identity());
  }
  std::copy_n(rescale, tile.rows.size(), copy.rescale);

  if (waiting_.rows > 0) {
    add_waiting(waiting_.keys + lead);
  } else {
    prefetch_now({copy.lists, copy.lists + lead});
  }
  prefetched_ = lead;
  std::swap(copies_[0], copies_[1]);
  waiting_.weights = copy.weights;
  waiting_.values = {.rows = {reinterpret_cast<abi::Rows>(copy.lists)}, .scales = copy.scales};
  waiting_.rescale = copy.rescale;
  waiting_.output = output_ + (tile.rows.begin * selection_.backend.padded(waiting_.dim));
  waiting_.rows = i32(tile.rows.size());
  waiting_.keys = i32(padded);
}

// NOLINTBEGIN(*-int-to-ptr)
void KeptValues::prefetch_now(std::span<const uintptr_t> rows) const {
  for (const uintptr_t row : rows) {
    for (int64_t line = 0; line < lines_; ++line)
      __builtin_prefetch(reinterpret_cast<const void*>(row + (line * kLine)));
  }
}
// NOLINTEND(*-int-to-ptr)

void KeptValues::finish() {
  if (waiting_.rows > 0) add_waiting(waiting_.keys);
}

void KeptValues::add_waiting(int64_t end) {
  waiting_.ahead = {copies_[0].lists, kListStride, shift_, i32(prefetched_ << shift_),
                    i32((end - prefetched_) << shift_)};
  call(selection_.decode_values->weighted_sum, waiting_);
  waiting_.rows = 0;
}

}  // namespace attnc::runtime
