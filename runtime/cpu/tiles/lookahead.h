// The memory that will be read next, which kernels prefetch while they compute.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "runtime/abi/kernel_abi.h"
#include "runtime/base/arena.h"
#include "runtime/base/range.h"

namespace attnc::runtime {

/// A list of chunks, in the order that they will be read. Memory serves a few streams of addresses
/// much faster than one, so the list is cut into equal parts that are prefetched side by side.
class Lookahead {
 public:
  static constexpr int64_t kLine = abi::Lookahead::kLine;

  /// Rows of `bytes` each, `stride` bytes apart.
  struct Run {
    const void* first;
    int64_t count, stride, bytes;

    /// The same, as one row if there are no gaps.
    Run joined() const { return stride == bytes ? Run{first, 1, 0, count * bytes} : *this; }
  };

  Lookahead(Arena& arena, int64_t capacity)
      : table_(arena.take<uintptr_t>(capacity + abi::Lookahead::kMaxStreams)),
        capacity_(capacity) {}

  /// Starts a list whose rows are mostly multiples of `bytes`. Longer chunks make it shorter.
  void clear(int64_t bytes) {
    constexpr int kMostShift = 4;
    const auto lines = static_cast<uint64_t>(ceil_div(bytes, kLine));
    const auto about_an_eighth = static_cast<int>(std::bit_width(lines / 16));
    shift_ = std::min(std::max(std::countr_zero(lines), about_an_eighth), kMostShift);
    size_ = stride_ = taken_ = 0;
  }

  /// What does not fit is left out.
  void add(Run run) {
    run = run.joined();
    const int64_t chunks = (run.bytes + (kLine << shift_) - 1) / kLine >> shift_;
    const int64_t step = kLine << shift_;
    int64_t size = size_;
    auto row = reinterpret_cast<uintptr_t>(run.first);
    for (int64_t r = 0; r < run.count; ++r, row += run.stride) {
      const int64_t end = std::min(capacity_, size + chunks);
      for (uintptr_t chunk = row; size < end; chunk += step) table_[size++] = chunk;
    }
    size_ = size;
  }

  /// Likewise for rows that lie anywhere.
  void add(std::span<const void* const> rows, int64_t bytes) {
    const int64_t step = kLine << shift_;
    const int64_t chunks = (bytes + step - 1) / kLine >> shift_;
    if (std::ssize(rows) * chunks > capacity_ - size_) return;
    uintptr_t* const to = table_ + std::exchange(size_, size_ + (std::ssize(rows) * chunks));
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (int64_t r = 0; r < std::ssize(rows); ++r)
        to[(r * chunks) + chunk] = reinterpret_cast<uintptr_t>(rows[r]) + (chunk * step);
    }
  }

  /// Cuts the list into equally long streams. Until then, there is nothing to take.
  void cut_into(int64_t streams) {
    stride_ = ceil_div(size_, streams);
    for (; size_ < stride_ * streams; ++size_) table_[size_] = table_[size_ - 1];
  }

  bool empty() const { return stride_ == 0; }

  /// The next `share` of all that was added.
  abi::Lookahead take(float share) {
    const int64_t steps = stride_ << shift_;
    const int64_t count = std::min(
        steps - taken_, static_cast<int64_t>((share * static_cast<float>(steps)) + 0.999f));
    return {table_, i32(stride_), shift_, i32(std::exchange(taken_, taken_ + count)), i32(count)};
  }

  /// Prefetches about the next `lines` here and now.
  void prefetch(int64_t lines) {
    if (empty()) return;
    const int64_t streams = size_ / stride_;
    const int64_t end = std::min(taken_ + (lines / streams), stride_ << shift_);
    for (int64_t step = std::exchange(taken_, end); step < end; ++step) {
      const int64_t offset = (step & ((1 << shift_) - 1)) * kLine;
      for (int64_t entry = step >> shift_; entry < size_; entry += stride_)
        __builtin_prefetch(
            reinterpret_cast<const void*>(table_[entry] + offset));  // NOLINT(*-int-to-ptr)
    }
  }
  int64_t lines() const { return size_ << shift_; }

 private:
  uintptr_t* table_;
  int64_t capacity_;
  int64_t size_ = 0, stride_ = 0, taken_ = 0;
  int shift_ = 0;
};

}  // namespace attnc::runtime
