// Rows that have been copied into scratch, as a product of some arithmetic reads them.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// Rows where they lie. The table is padded to whole vectors, and so are the scales.
struct StoredRows {
  abi::Rows rows;
  attnc_dtype type;
  int64_t count, width;
  const float* scales = nullptr;  ///< Of i8 rows.
};

class Staged {
 public:
  enum Layout : uint8_t {
    kRows,         ///< The left operand of a sum over components.
    kStrips,       ///< Its right operand, with the rows in the lanes.
    kInterleaved,  ///< An operand of a sum over rows. In f32 this is the same as kRows.
  };

  /// Has room for `capacity` rows of `width` in any arithmetic.
  Staged(Arena& arena, const Backend& backend, Layout layout, int64_t capacity, int64_t width);

  /// Copies `factor` times the rows.
  void load(Arithmetic arithmetic, const StoredRows& stored, float factor = 1) {
    load(layout_, arithmetic, stored, factor);
  }
  /// Likewise in another layout. Only in f32 is there room for one that it was not made for.
  void load(Layout layout, Arithmetic arithmetic, const StoredRows& stored, float factor = 1);

  /// From `row` on, which is the first of a strip or of a word if the layout has those.
  abi::Operand from(int64_t row) const {
    return {.staged = words_ + ((row * stride_) >> shift_),
            .scales = scales_ + row,
            .offsets = offsets_ + row};
  }
  const float* words() const { return words_; }
  int64_t stride() const { return stride_; }
  float* scales() const { return scales_; }

 private:
  /// A narrow arithmetic takes several passes, so it takes so few rows at a time that they stay in
  /// L1.
  static constexpr int64_t kRowsAtATime = 32;

  void widen(bool strips, const StoredRows& stored, float factor);
  void quantise(Arithmetic arithmetic, const StoredRows& stored, float factor);

  const Backend& backend_;
  Layout layout_;
  int64_t width_;
  int64_t stride_ = 0;  // in words, from one row of words to the next
  int shift_ = 0;       // takes a row to its row of words
  float *words_, *scales_;
  int32_t* offsets_;
  float *inverses_, *spare_, *untransposed_;
};

}  // namespace attnc::runtime
