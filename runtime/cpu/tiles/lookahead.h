// The memory that will be read next, which kernels prefetch while they compute.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "runtime/abi/kernel_abi.h"
#include "runtime/base/arena.h"
#include "runtime/base/range.h"

namespace attnc::runtime {

/// Memory serves two streams of addresses faster than one, so two are dealt out in turn.
class Lookahead {
 public:
  static constexpr int64_t kChunk = abi::Lookahead::kProbes * kCacheLine;

  /// Rows of `bytes` each, `stride` bytes apart.
  struct Run {
    const void* first;
    int64_t count, stride, bytes;
  };

  /// Each stream holds up to `capacity` chunks, and `table` has room for both.
  Lookahead(uintptr_t* table, int64_t capacity) : table_(table), capacity_(capacity) {}

  void clear() { *this = {table_, capacity_}; }

  /// What does not fit is left out.
  void add(size_t stream, Run run) {
    if (run.stride == run.bytes) run.bytes *= std::exchange(run.count, 1);
    pitch_ = std::max(pitch_, std::min(run.bytes, kChunk) / abi::Lookahead::kProbes);
    int64_t size = sizes_[stream];
    auto row = reinterpret_cast<uintptr_t>(run.first);
    for (int64_t r = 0; r < run.count; ++r, row += run.stride) {
      const int64_t end = std::min(capacity_, size + ceil_div(run.bytes, kChunk));
#pragma GCC unroll 4
      for (uintptr_t chunk = row; size < end; chunk += kChunk)
        table_[(2 * size++) + stream] = chunk;
    }
    sizes_[stream] = size;
  }

  /// Brings the shorter stream level with the longer. This comes before `take`.
  void level() {
    const size_t shorter = sizes_[0] < sizes_[1] ? 0 : 1;
    for (int64_t& size = sizes_[shorter]; size < sizes_[1 - shorter]; ++size) {
      table_[(2 * size) + shorter] = table_[(2 * size) + 1 - shorter];
    }
  }

  /// The next `share` of all that was added.
  abi::Lookahead take(float share) {
    const int64_t all = 2 * sizes_[0];
    const int64_t count =
        std::min(all - taken_, 1 + static_cast<int64_t>(share * static_cast<float>(all)));
    return {table_ + std::exchange(taken_, taken_ + count), i32(count), i32(pitch_)};
  }

 private:
  uintptr_t* table_;
  int64_t capacity_;
  std::array<int64_t, 2> sizes_{};
  int64_t taken_ = 0, pitch_ = 0;
};

}  // namespace attnc::runtime
