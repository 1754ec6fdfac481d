// One block of keys and values, in the form that a schedule's products read.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/lookahead.h"
#include "runtime/cpu/tiles/staged.h"

namespace attnc::runtime {

/// Finds the rows of one key head of one sequence, contiguous or paged.
struct KeySource {
  /// Writes a pointer for each of `keys`, into a tensor that is shaped as k is.
  void locate(const attnc_tensor& tensor, Range keys, const void** rows) const;
  /// Copies the one f32 of each row.
  void gather(const attnc_tensor& tensor, Range keys, float* scales) const;
  /// Adds the keys to one stream of the lookahead, and their values to the other.
  void prefetch(Range keys, Lookahead& lookahead) const;

  const Problem* problem = nullptr;
  Sequence sequence{};
  int64_t kv_head = 0;
};

class KeyBlock {
 public:
  class Side {
   public:
    /// Each of these three is from key `first` on.
    abi::Operand in_place(int64_t first) const {
      return {.rows = rows_ + (first - first_), .scales = scales_ + (first - first_)};
    }
    abi::Operand in_strips(int64_t first) const { return strips_.from(first - first_); }
    abi::Operand interleaved(int64_t first) const { return interleaved_.from(first - first_); }

   private:
    friend KeyBlock;

    Side(Arena& arena, const Selection& selection, int64_t width, bool strips, bool interleaved);
    StoredRows locate(const KeySource& source, const attnc_tensor& tensor,
                      const attnc_tensor& row_scales, Range keys);

    const Backend& backend_;
    int64_t width_, first_ = 0;
    const void** rows_;
    float *scales_, *zeros_;
    Staged strips_, interleaved_;
  };

  /// How a block is read: where it lies, or staged for the products of a pass.
  enum Use : uint8_t {
    kInPlace,
    kForward,        ///< Q K^T and P V.
    kLogits,         ///< Q K^T and dO V^T.
    kBackward,       ///< Those two, and dS K.
    kQueryGradient,  ///< dS K alone.
  };

  KeyBlock(Arena& arena, const Selection& selection);

  /// `range` begins on a whole vector.
  void load(const KeySource& source, Range range, Use use, Arithmetic arithmetic);

  Side keys, values;
};

}  // namespace attnc::runtime
