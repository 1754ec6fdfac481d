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

  /// The most lines in a chunk, as a power of two. Long chunks make a list quicker to write, but
  /// one that is longer than its row fetches what nothing reads.
  enum Chunks : uint8_t { kShort = 4, kLong = 8 };

  /// Starts a list whose rows are mostly multiples of `bytes`.
  void clear(int64_t bytes, Chunks chunks = kShort) {
    const auto lines = static_cast<uint64_t>(ceil_div(bytes, kLine));
    const auto about_an_eighth = static_cast<int>(std::bit_width(lines / 16));
    shift_ = std::min<int>(std::max(std::countr_zero(lines), about_an_eighth), chunks);
    size_ = mark_ = stride_ = taken_ = 0;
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

  /// Marks the end of the list's first part.
  void mark() { mark_ = size_; }
  /// Starts the same list again, with its two parts moved by these many bytes.
  void move(int64_t first, int64_t second) {
    for (uintptr_t& chunk : std::span(table_, mark_)) chunk += first;
    for (uintptr_t& chunk : std::span(table_ + mark_, table_ + size_)) chunk += second;
    taken_ = 0;
  }

  /// Cuts the list into equally long streams. Until then, there is nothing to take.
  void cut_into(int64_t streams) {
    stride_ = i32(size_ + streams - 1) / i32(streams);
    for (; size_ < stride_ * streams; ++size_) table_[size_] = table_[size_ - 1];
  }

  /// The next `share` of all that was added.
  abi::Lookahead take(float share) {
    const int64_t steps = stride_ << shift_;
    const auto wanted =
        static_cast<int64_t>((std::min(share, 1.0f) * static_cast<float>(steps)) + 0.999f);
    const int64_t count = std::min(steps - taken_, wanted);
    return {table_, i32(stride_), shift_, i32(std::exchange(taken_, taken_ + count)), i32(count)};
  }

 private:
  uintptr_t* table_;
  int64_t capacity_;
  int64_t size_ = 0, mark_ = 0, stride_ = 0, taken_ = 0;
  int shift_ = 0;
};

}  // namespace attnc::runtime
