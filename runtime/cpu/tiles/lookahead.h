// The memory that will be read next, which kernels prefetch while they compute.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/abi/kernel_abi.h"
#include "runtime/base/arena.h"
#include "runtime/base/range.h"

namespace attnc::runtime {

/// A list of chunks, in the order that they will be read. Memory serves a few streams of addresses
/// much faster than one, so the list is cut into equal parts that are prefetched side by side.
class Lookahead {
 public:
  static constexpr int64_t kChunk = abi::Lookahead::kProbes * kCacheLine;
  static constexpr int64_t kStreams = abi::Lookahead::kStreams;

  /// Rows of `bytes` each, `stride` bytes apart.
  struct Run {
    const void* first;
    int64_t count, stride, bytes;
  };

  Lookahead(Arena& arena, int64_t capacity)
      : table_(arena.take<uintptr_t>(capacity + kStreams)), capacity_(capacity) {}

  void clear() { size_ = taken_ = pitch_ = 0; }

  /// What does not fit is left out.
  void add(Run run) {
    if (run.stride == run.bytes) run.bytes *= std::exchange(run.count, 1);
    pitch_ = std::max(pitch_, std::min(run.bytes, kChunk) / abi::Lookahead::kProbes);
    int64_t size = size_;
    auto row = reinterpret_cast<uintptr_t>(run.first);
    for (int64_t r = 0; r < run.count; ++r, row += run.stride) {
      const int64_t end = std::min(capacity_, size + ceil_div(run.bytes, kChunk));
      for (uintptr_t chunk = row; size < end; chunk += kChunk) table_[size++] = chunk;
    }
    size_ = size;
  }

  /// Makes the streams equally long. This comes before `take`.
  void level() {
    for (; size_ % kStreams != 0; ++size_) table_[size_] = table_[size_ - 1];
  }

  /// The next `share` of all that was added.
  abi::Lookahead take(float share) {
    const int64_t all = size_ / kStreams;
    const auto count = std::min(all - taken_, static_cast<int64_t>((share * static_cast<float>(all)) + 0.999f));
    return {table_ + std::exchange(taken_, taken_ + count), i32(count), i32(all), i32(pitch_)};
  }

 private:
  uintptr_t* table_;
  int64_t capacity_;
  int64_t size_ = 0, taken_ = 0, pitch_ = 0;
};

}  // namespace attnc::runtime
