// One block of keys and values, in the form that a schedule's products read.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/lookahead.h"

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
    /// From key `first` on. In strips, the keys are in the lanes.
    abi::Operand in_strips(int64_t first) const { return from(first, strips_, depth_); }
    abi::Operand in_rows(int64_t first) const { return from(first, tile_, abi::odd_lines(width_)); }

   private:
    friend KeyBlock;

    Side(Arena& arena, const Selection& selection, int64_t width, bool strips, bool tile);
    void load(const KeySource& source, const attnc_tensor& tensor, const attnc_tensor& row_scales,
              Range keys, bool in_place);
    abi::Operand from(int64_t first, const float* staged, int64_t stride) const {
      const int64_t skip = first - first_;
      return {staged + (skip * stride), rows_ + skip, scales_ + skip};
    }

    const Backend& backend_;
    int64_t width_, depth_, first_ = 0;
    const void** rows_;
    float *scales_, *strips_, *tile_, *zeros_;
  };

  KeyBlock(Arena& arena, const Selection& selection);

  /// Finds `range`, which begins on a whole vector, and stages it unless it is read in place.
  void load(const KeySource& source, Range range, bool in_place);

  Side keys, values;
};

}  // namespace attnc::runtime
