// The memory that a worker will read next, which its kernels prefetch while they compute.
#pragma once

#include <algorithm>

#include <cstdint>
#include <utility>

#include "runtime/arena.h"
#include "runtime/kernel_abi.h"
#include "runtime/range.h"

namespace attnc::runtime {

class Lookahead {
 public:
  static constexpr int64_t kChunk = abi::Lookahead::kProbes * kCacheLine;

  Lookahead(Arena& arena, int64_t capacity)
      : chunks_(arena.take<uintptr_t>(capacity)), capacity_(capacity) {}

  void clear() {
    pending_ = {};
    pitch_ = 0;
  }

  /// Adds `count` rows of `bytes` each, `stride` apart. What does not fit is left out.
  void add(const void* first, int64_t count, int64_t stride, int64_t bytes) {
    if (stride == bytes) bytes *= std::exchange(count, 1);
    pitch_ = std::max(pitch_, std::min(bytes, kChunk) / abi::Lookahead::kProbes);
    const int64_t chunks = ceil_div(bytes, kChunk);
    auto row = reinterpret_cast<uintptr_t>(first);
    for (int64_t r = 0; r < count && pending_.end + chunks <= capacity_; ++r, row += stride) {
      uintptr_t* const to = chunks_ + pending_.end;
      for (int64_t c = 0; c < chunks; ++c) to[c] = row + (c * kChunk);
      pending_.end += chunks;
    }
  }

  /// The next `share` of all that was added.
  abi::Lookahead take(float share) {
    const int64_t count = std::min(
        pending_.size(), 1 + static_cast<int64_t>(share * static_cast<float>(pending_.end)));
    pending_.begin += count;
    return {chunks_ + pending_.begin - count, i32(count), i32(pitch_)};
  }

 private:
  uintptr_t* chunks_;
  int64_t capacity_;
  Range pending_;
  int64_t pitch_ = 0;
};

}  // namespace attnc::runtime
