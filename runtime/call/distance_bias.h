// A bias for each head and each distance from a query to a key, as T5 learns one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "runtime/abi/cpu.h"
#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {

class DistanceBias {
 public:
  /// `table` is [heads, count], and its middle column is for a distance of 0.
  DistanceBias(const float* table, int64_t heads, int64_t count) : count_(count) {
    require(table && count > 0 && count <= kMaxExtent && count % 2 == 1,
            "distance_bias has {} columns; it needs an odd number", table ? count : 0);
    for (const float* row = table; row < table + (heads * count); row += count) {
      require(std::all_of(row, row + count, [](float x) { return std::isfinite(x); }),
              "distance_bias is not finite");
      padded_.insert(padded_.end(), kMargin, row[0]);
      padded_.insert(padded_.end(), row, row + count);
      padded_.insert(padded_.end(), kMargin, row[count - 1]);
    }
  }

  /// Returns a head's biases for a block of keys, the first of which is this far after the query.
  const float* from(int64_t head, int64_t distance) const {
    const int64_t column = std::clamp(distance + (count_ / 2), -kMargin, count_);
    return &padded_[(head * (count_ + (2 * kMargin))) + kMargin + column];
  }

 private:
  // Each row repeats its ends for a whole block, so the biases of any block are contiguous.
  static constexpr int64_t kMargin = abi::kMaxKeyBlock;

  int64_t count_;
  std::vector<float> padded_;
};

}  // namespace attnc::runtime
