// One block of keys and values, in the form that a schedule's products read.
#pragma once

#include <cstdint>

#include "runtime/arena.h"
#include "runtime/lookahead.h"
#include "runtime/problem.h"

namespace attnc::runtime {

/// Finds the rows of one key head of one sequence, contiguous or paged.
struct KeySource {
  /// Writes a pointer for each of `keys`, into a tensor that is shaped as k is.
  void locate(const attnc_tensor& tensor, Range keys, const void** rows) const;
  /// Copies the one f32 of each row.
  void gather(const attnc_tensor& tensor, Range keys, float* scales) const;
  /// Adds the keys to one stream of the lookahead, and their values to the other.
  void announce(Range keys, Lookahead& lookahead) const;

  const Problem* problem = nullptr;
  Sequence sequence{};
  int64_t kv_head = 0;
};

class KeyBlock {
 public:
  KeyBlock(Arena& arena, const Selection& selection);

  /// Finds `keys`, which begin on a whole vector, and stages them unless they are read in place.
  void load(const KeySource& source, Range keys, bool in_place);

  /// The operands from key `first` on.
  abi::Operand keys(int64_t first) const { return keys_.from(first - first_); }
  abi::Operand values(int64_t first) const { return values_.from(first - first_); }

 private:
  struct Side {
    Side(Arena& arena, const Selection& selection, int64_t width, int64_t stride);
    void find(const KeySource& source, const attnc_tensor& tensor, const attnc_tensor& row_scales,
              Range keys, int64_t padded_count) const;
    abi::WidenArgs staging(int64_t count) const {
      return {rows, scales, staged, 1, i32(stride), i32(count), i32(width)};
    }
    abi::Operand from(int64_t skip) const {
      return {staged + (skip * stride), rows + skip, scales + skip};
    }

    int64_t width, stride;
    const void** rows;
    float *scales, *staged, *zeros;
  };

  const Backend& backend_;
  Side keys_, values_;
  int64_t first_ = 0;
};

}  // namespace attnc::runtime
