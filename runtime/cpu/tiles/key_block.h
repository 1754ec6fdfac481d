// One block of keys and values, in the form that a schedule's products read.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/lookahead.h"
#include "runtime/cpu/tiles/quarantine.h"
#include "runtime/cpu/tiles/rounds.h"
#include "runtime/cpu/tiles/staged.h"

namespace attnc::runtime {

/// A kernel can read a tensor as a tile, with 32-bit offsets, if its rows are no further apart.
inline constexpr int64_t kMaxTileStride = INT32_MAX / (2 * abi::kMaxKeyBlock);

/// Finds the rows of one key head of one sequence, contiguous or paged.
///
/// With chosen keys, a range is of entries in one query's list, and stands for those of its keys
/// that are inside the query's band.
struct KeySource {
  KeySource() = default;
  KeySource(const Problem& problem, const Sequence& sequence, int64_t kv_head, int64_t query = 0);

  /// Writes a pointer for each of `keys`, into a tensor that is shaped as k is. Returns how many.
  int64_t locate(const attnc_tensor& tensor, Range keys, const void** rows) const;
  /// Copies the one f32 of each row.
  void gather(const attnc_tensor& tensor, Range keys, float* scales) const;
  /// Adds a round's keys to the lookahead, and then their values. `stripe` counts the key heads,
  /// from this one on.
  void prefetch(const Round& round, int64_t stripe, Lookahead& lookahead) const;
  /// These add some rows of one tensor, and the scales of an i8 cache's keys and values.
  void prefetch(const attnc_tensor& tensor, Range keys, int64_t stripe, Lookahead& lookahead) const;
  void prefetch_scales(Range keys, int64_t stripe, Lookahead& lookahead) const;

  /// Guesses whether these keys and their values are in the CPU's caches, by timing a few loads.
  /// They must not be paged.
  bool seems_cached(Range keys) const;

  /// A size that divides the unbroken runs of memory among `count` keys and their values.
  int64_t run_bytes(int64_t count, int64_t stripe) const;

  /// Calls `visit(key)` for each chosen key.
  template <class Visit>
  void for_each_chosen(Range entries, Visit visit) const {
    for (int64_t n = entries.begin; n < entries.end; ++n) {
      if (indices[n] >= band.begin && indices[n] < band.end) visit(indices[n]);
    }
  }

  const Problem* problem = nullptr;
  Sequence sequence{};
  int64_t kv_head = 0;
  const int32_t* indices = nullptr;
  Range band;
};

class KeyBlock {
 public:
  class Side {
   public:
    /// Each of these three is from key `first` on.
    abi::Operand in_place(int64_t first) const {
      const int64_t skipped = first - first_;
      return {.staged = floats_ + (skipped * stride_),
              .rows = stored_.rows + skipped,
              .scales = stored_.scales + skipped,
              .stride = i32(stride_)};
    }
    abi::Operand in_strips(int64_t first) const { return strips_.from(first - first_); }
    abi::Operand interleaved(int64_t first) const { return interleaved_.from(first - first_); }

   private:
    friend KeyBlock;

    Side(Arena& arena, const Selection& selection, int64_t width, bool strips, bool interleaved);
    void locate(const KeySource& source, const attnc_tensor& tensor, const attnc_tensor& row_scales,
                Range keys);
    /// Points `floats_` at the tensor itself, if its rows are as the short schedule reads them.
    bool find_floats(const KeySource& source, const attnc_tensor& tensor, Range keys);
    /// Points `floats_` at a copy of the located rows.
    void copy_floats(Staged& into);

    const Backend& backend_;
    int64_t width_, first_ = 0;
    const void** rows_;
    float *scales_, *zeros_;
    StoredRows stored_{};
    const float* floats_ = nullptr;  // Only the short schedule reads these, at this stride.
    int64_t stride_ = 0;
    Staged strips_, interleaved_;
  };

  /// The products that read a block.
  enum Use : uint8_t {
    kForward,        ///< Q K^T and P V.
    kLogits,         ///< Q K^T and dO V^T.
    kBackward,       ///< Those two, and dS K.
    kQueryGradient,  ///< dS K alone.
  };

  KeyBlock(Arena& arena, const Selection& selection);

  /// `range` begins on a whole vector. A `careful` load sifts the operand of the sum over keys.
  void load(const KeySource& source, Range range, Use use, Schedule schedule, Arithmetic arithmetic,
            bool careful);

  Side keys, values;
  Quarantine quarantine;  ///< Of the values of P V, or the keys of dS K.
};

}  // namespace attnc::runtime
