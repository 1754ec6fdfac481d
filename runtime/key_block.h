// One block of keys and values, in the form that a schedule's products read.
#pragma once

#include <cstdint>

#include "runtime/arena.h"
#include "runtime/problem.h"

namespace attnc::runtime {

class KeyBlock {
 public:
  KeyBlock(Arena& arena, const Selection& selection, const Problem* problem);

  /// Chooses whose keys are read, and for which products.
  void select(const Sequence& sequence, int64_t kv_head, const abi::Products& products);

  /// Moves to `keys`, which begin on a whole vector. Nothing is read until it is asked for.
  void move_to(Range keys);

  /// The operands from key `first` on.
  abi::Operand keys(int64_t first);
  abi::Operand values(int64_t first);

 private:
  void load();
  void locate(const attnc_tensor& tensor, Range keys, int64_t count, const void** rows) const;
  void gather_scales(const attnc_tensor& tensor, int64_t count, float* scales) const;
  abi::Operand operand(const float* staged, int64_t staged_width, const void* const* rows,
                       const float* scales, int64_t first) const;

  const Selection& selection_;
  const Problem* problem_;
  int64_t padded_dim_, padded_value_dim_;

  Sequence sequence_{};
  int64_t kv_head_ = 0;
  int64_t lookahead_ = 0;
  bool in_place_ = false;
  Range keys_;
  bool loaded_ = false;

  // Key rows, value rows, then the next block's key rows: the order in which they are read, so a
  // kernel finds what to prefetch a fixed distance ahead.
  const void** rows_;
  const void** value_rows_ = nullptr;
  float *key_scales_, *value_scales_;
  float *staged_keys_, *staged_values_;
};

}  // namespace attnc::runtime
