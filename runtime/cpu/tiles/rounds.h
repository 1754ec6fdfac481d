// The order in which a walk takes its blocks of keys.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/base/range.h"

namespace attnc::runtime {

/// A round is the blocks that are prefetched together. Its second may be empty.
using Round = std::array<Range, 2>;

class Rounds {
 public:
  enum Order : uint8_t {
    kAscending,
    /// A round has a block from each half of the keys. With their values that makes four unbroken
    /// streams, where ascending blocks make two.
    kHalvesTogether,
    /// The blocks of a stripe are large, so each is a round. The order, and so the result, is the
    /// same.
    kHalvesInTurn,
  };
  static constexpr int kStreamsOfHalves = 4;

  Rounds(Range keys, int64_t key_block, Order order)
      : keys_(keys),
        key_block_(key_block),
        first_(keys.begin / key_block),
        blocks_(keys.empty() ? 0 : ceil_div(keys.end, key_block) - first_),
        order_(order) {}

  int64_t count() const { return order_ == kHalvesTogether ? half() : blocks_; }
  Range keys() const { return keys_; }
  Round operator[](int64_t n) const {
    if (order_ == kHalvesTogether) return {block(n), block(half() + n)};
    return {block(order_ == kAscending ? n : (n / 2) + (n % 2 * half()))};
  }

 private:
  int64_t half() const { return ceil_div(blocks_, 2); }
  Range block(int64_t index) const {
    const Range piece = keys_.piece(first_ + index, key_block_);
    return piece.empty() ? Range{} : piece;
  }

  Range keys_;
  int64_t key_block_, first_, blocks_;
  Order order_;
};

}  // namespace attnc::runtime
