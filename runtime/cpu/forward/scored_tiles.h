// Tiles of decode's logits, which wait here for their softmax.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/cpu/tiles/visibility.h"

namespace attnc::runtime {

class ScoredTiles {
 public:
  ScoredTiles(Arena& arena, int64_t max_rows)
      : capacity_(std::min(kMostRows, max_rows * kEnoughBlocks) + abi::kFewRows),
        entries_(arena.take<Entry>(capacity_)),
        scores_(arena.take<float>(capacity_, abi::kScoreStride)) {}

  /// Whether another tile might not fit.
  bool is_full() const { return rows_ + abi::kFewRows > capacity_; }

  /// Returns where the tile's logits go.
  float* add(const Tile& tile) {
    float* const scores = scores_ + (rows_ * abi::kScoreStride);
    entries_[count_++] = {tile.rows, tile.keys, scores};
    rows_ += tile.rows.size();
    return scores;
  }

  /// Calls `visit(tile, logits)` with each in turn, and then holds none.
  template <class Visit>
  void drain(Visit visit) {
    for (const Entry& entry : std::span(entries_, count_))
      visit(Tile{entry.rows, entry.keys}, entry.scores);
    count_ = rows_ = 0;
  }

 private:
  static constexpr int64_t kEnoughBlocks = 8, kMostRows = 128;

  struct Entry {
    Range rows, keys;
    float* scores;
  };

  int64_t capacity_, count_ = 0, rows_ = 0;
  Entry* entries_;
  float* scores_;
};

}  // namespace attnc::runtime
