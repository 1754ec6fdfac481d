// What a dense mask holds in each of its cells, found once for all the heads that share it.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"

namespace attnc::runtime {

/// The abi::MaskFlag bits of some elements of a mask's row.
uint8_t mask_flags(attnc_dtype type, const void* row, Range columns);

/// The first thread that asks about a cell reads it, so there is no pass of its own to wait for.
class MaskSummary {
 public:
  MaskSummary(Arena& arena, const Extents& largest);

  /// Forgets every cell. Returns whether this problem has a mask that can be summarised.
  bool start(const Problem& problem);

  /// The abi::MaskFlag bits of the cells that hold these pairs. Any thread may call this.
  int32_t flags(int64_t sequence, Range queries, Range keys) const;

 private:
  static constexpr int64_t kRows = 8, kColumns = 64;

  uint8_t scan(int64_t batch, Range rows, Range columns) const;

  int64_t capacity_;
  uint8_t* cells_;
  attnc_tensor mask_{};  // with an extent of 1 wherever it is broadcast
  int64_t rows_ = 0, columns_ = 0;
};

}  // namespace attnc::runtime
