// The tiles that the pass for D computed, kept so that the main pass need not repeat two products.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "runtime/abi/cpu.h"
#include "runtime/base/arena.h"
#include "runtime/base/range.h"

namespace attnc::runtime {

/// Both passes walk an item's tiles in the same order, and the first tiles are kept until the room
/// runs out. A kept tile rounds differently, so the room must not depend on the threads or the
/// plan.
class SavedTiles {
 public:
  /// Two tiles at the stride of scores, and each row's maximum when they were made.
  struct Slot {
    float *weights, *terms, *max;
  };

  /// Has room for items of `rows` over `keys`, or else as much as a core's caches serve quickly.
  SavedTiles(Arena& arena, int64_t rows, int64_t keys, int64_t key_block)
      : side_by_side_(2 * key_block <= abi::kMaxKeyBlock),
        capacity_(std::min(rows * ceil_div(keys, key_block), kMostRows / rows_for_each())),
        tiles_(arena.take<float>(capacity_ * rows_for_each(), abi::kScoreStride)),
        max_(arena.take<float>(capacity_)) {}

  /// Starts a pass.
  void rewind() { used_ = 0; }
  /// Whether the pass so far has had a slot for every tile.
  bool has_all() const { return used_ <= capacity_; }

  /// The place of the pass's next tile.
  std::optional<Slot> next(int64_t rows) {
    const int64_t first = std::exchange(used_, used_ + rows);
    if (!has_all()) return std::nullopt;
    float* const weights = tiles_ + (first * rows_for_each() * abi::kScoreStride);
    return Slot{weights,
                weights + (side_by_side_ ? abi::kMaxKeyBlock / 2 : rows * abi::kScoreStride),
                max_ + first};
  }

 private:
  static constexpr int64_t kMostRows = (int64_t{8} << 20) / (abi::kScoreStride * sizeof(float));

  int64_t rows_for_each() const { return side_by_side_ ? 1 : 2; }

  bool side_by_side_;
  int64_t capacity_, used_ = 0;
  float *tiles_, *max_;
};

}  // namespace attnc::runtime
