// The order in which a walk takes its blocks of keys.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/base/range.h"

namespace attnc::runtime {

/// A round is the blocks that are prefetched together. Its second may be empty.
using Round = std::array<Range, 2>;

/// Decode takes a block from each half of its keys in a round. With their values that makes four
/// unbroken streams, which the hardware's own prefetcher runs ahead of.
class Rounds {
 public:
  Rounds(Range keys, int64_t key_block, bool in_halves)
      : keys_(keys), key_block_(key_block), first_(keys.begin / key_block) {
    const int64_t blocks = keys.empty() ? 0 : ceil_div(keys.end, key_block) - first_;
    count_ = in_halves ? ceil_div(blocks, 2) : blocks;
  }

  int64_t count() const { return count_; }
  Range keys() const { return keys_; }
  Round operator[](int64_t n) const {
    const auto block = [&](int64_t index) {
      const Range piece = keys_.piece(first_ + index, key_block_);
      return piece.empty() ? Range{} : piece;
    };
    return {block(n), block(count_ + n)};
  }

 private:
  Range keys_;
  int64_t key_block_, first_, count_;
};

}  // namespace attnc::runtime
