// Care for rows that are not finite. A product multiplies every pair of a tile, and the weight 0 of
// a hidden pair does not cancel a NaN or an infinity. So a walk whose results are not finite is
// done again with such rows held out of the products, and added only for the pairs that are seen.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/base/range.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/staged.h"

namespace attnc::runtime {

bool are_finite(const float* numbers, int64_t count);

/// Which pairs of a tile are hidden. Their weights cannot tell, since a visible one may be 0 too.
class HiddenPairs {
 public:
  HiddenPairs(Arena& arena, const Selection& selection);

  void note(Range tile_rows, Range tile_keys, const float* logits, bool is_short);
  /// Zeroes the hidden pairs of a tile that has the stride of scores.
  void clear(float* pairs) const;
  /// Where the tile has a pair, whose row and key count from the tile's first.
  int64_t pair_at(int64_t row, int64_t key) const {
    return is_short_ ? (key * abi::kShortStride) + row : (row * abi::kScoreStride) + key;
  }
  /// Hides one of the tile's keys from all of its rows.
  void hide(int64_t key) const {
    for (int64_t row = 0; row < rows.size(); ++row) is_hidden_[pair_at(row, key)] = true;
  }
  bool has(int64_t pair) const { return is_hidden_[pair]; }

  Range rows, keys;

 private:
  template <class Visit>
  void for_each_pair(Visit visit) const;

  const Backend& backend_;
  bool* is_hidden_;
  bool is_short_ = false;
};

/// Holds the rows of one operand that are not finite.
class Quarantine {
 public:
  /// What the operand has a row for. The product has one for each of the other kind.
  enum Rows : uint8_t { kKeys, kQueries };

  Quarantine(Arena& arena, const Backend& backend, Rows kind, int64_t capacity, int64_t width);

  /// Returns the rows with zeros in place of those that it holds. They are numbered from `first`.
  StoredRows sift(const StoredRows& stored, int64_t first = 0, float factor = 1);

  /// Adds what the held rows would have added to a product with `pairs`, but for the hidden pairs.
  /// `total` has rows of whole vectors, numbered as the tile's are.
  void add(const float* pairs, const HiddenPairs& hidden, float* total) const;

 private:
  /// Returns `factor` times a row, in f32.
  const float* widen(int64_t row) const;

  const Backend& backend_;
  Rows kind_;
  StoredRows stored_{};
  int64_t first_ = 0;
  float factor_ = 1;
  const void **rows_, **sifted_rows_;
  float *sifted_scales_, *wide_, *zeros_;
};

}  // namespace attnc::runtime
