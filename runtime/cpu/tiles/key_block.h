// One block of keys and values, in the form that a schedule's products read.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/key_source.h"
#include "runtime/cpu/tiles/quarantine.h"
#include "runtime/cpu/tiles/staged.h"

namespace attnc::runtime {

/// A kernel can read a tensor as a tile, with 32-bit offsets, if its rows are no further apart.
inline constexpr int64_t kMaxTileStride = INT32_MAX / (2 * abi::kMaxKeyBlock);

class KeyBlock {
 public:
  class Side {
   public:
    /// Each of these three is from key `first` on.
    abi::Operand in_place(int64_t first) const {
      const int64_t skipped = first - first_;
      return {.staged = floats_ + (skipped * stride_),
              .rows = {stored_.rows + skipped, shift_},
              .scales = stored_.scales + skipped,
              .stride = i32(stride_)};
    }
    abi::Operand in_strips(int64_t first) const { return strips_.from(first - first_); }
    abi::Operand interleaved(int64_t first) const { return interleaved_.from(first - first_); }

    /// Finds `keys` for decode, whose products shift the table that they are given.
    void move_to(const KeySource& source, int64_t head, Range keys) {
      const KeyRows& rows = source.*of_;
      const Spacing spacing = {keys.size(), rows.stride, rows.pages, rows.pages ? keys.begin : 0};
      if (spacing != spacing_) tabulate(source, head, keys);
      spacing_ = spacing;
      first_ = keys.begin;
      shift_ = rows.at(head, keys.begin) - static_cast<const std::byte*>(rows_[0]);
      if (rows.type == ATTNC_I8) gather_scales(source, head, keys);
    }

   private:
    friend KeyBlock;

    Side(Arena& arena, const Selection& selection, KeyRows KeySource::* of, int64_t width,
         bool strips, bool interleaved);
    void locate(const KeySource& source, int64_t head, Range keys);
    /// Points `floats_` at the tensor itself, if its rows are as the short schedule reads them.
    bool find_floats(const KeySource& source, int64_t head, Range keys);
    /// Points `floats_` at a copy of the located rows.
    void copy_floats(Staged& into);

    /// The table that `move_to` shifts. It serves any keys that are spaced alike.
    struct Spacing {
      int64_t count, stride;
      const int32_t* pages;
      int64_t first_key;  // in those pages

      bool operator==(const Spacing&) const = default;
    };
    void tabulate(const KeySource& source, int64_t head, Range keys);
    void gather_scales(const KeySource& source, int64_t head, Range keys);

    KeyRows KeySource::* of_;
    const void** rows_;
    Spacing spacing_{};
    int64_t first_ = 0, shift_ = 0;
    StoredRows stored_{};
    const Backend& backend_;
    int64_t width_;
    float *scales_, *zeros_;
    const float* floats_ = nullptr;  // Only the short schedule reads these, at this stride.
    int64_t stride_ = 0;
    Staged strips_, interleaved_;
  };

  /// The products that read a block.
  enum Use : uint8_t {
    kScores,         ///< Q K^T alone.
    kForward,        ///< Q K^T and P V.
    kLogits,         ///< Q K^T and dO V^T.
    kBackward,       ///< Those two, and dS K.
    kQueryGradient,  ///< dS K alone.
  };

  KeyBlock(Arena& arena, const Selection& selection);

  /// `range` begins on a whole vector. A `careful` load sifts the operand of the sum over keys.
  void load(const KeySource& source, int64_t head, Range range, Use use, Schedule schedule,
            Arithmetic arithmetic, bool careful);
  /// What that comes to in decode, without care or chosen keys.
  void move_to(const KeySource& source, int64_t head, Range range, Use use) {
    keys.move_to(source, head, range);
    if (use != kScores && source.values.bytes > 0) values.move_to(source, head, range);
  }

  Side keys, values;
  Quarantine quarantine;  ///< Of the values of P V, or the keys of dS K.
};

}  // namespace attnc::runtime
