// Cuts a projection's depth into blocks, and rounds its input and its weights alike in each.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>

#include "runtime/base/matrix.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

class Rounding {
 public:
  /// The widest vector's lanes, so that a strip of weights is rounded at once.
  static constexpr int64_t kMostRows = 16;

  /// Some columns of up to kMostRows rows.
  struct Block {
    abi::Rows rows;
    attnc_dtype type;
    int64_t count;
    Range depths;
  };

  /// Only the input's elements have the target's zero point.
  enum class Side : uint8_t { weights, input };

  /// Cuts `depth` into the fewest blocks of up to `longest`, about equal and of whole groups.
  Rounding(const abi::TargetKernels& kernels, Arithmetic arithmetic, int64_t depth,
           int64_t longest);

  Arithmetic arithmetic() const { return arithmetic_; }
  int64_t block() const { return block_; }

  /// The words of `terms` terms, with the zeros that fill their last group.
  int64_t words_in(int64_t terms) const {
    return round_up(terms, abi::kDepthGroup) / per_word(arithmetic_);
  }

  /// The arithmetic must be narrow. In integers, this also writes a step for each row.
  void round(const Block& block, Side side, RowView<float> words, float* steps) const;

 private:
  const abi::Quantisers* kernels_;
  Arithmetic arithmetic_;
  int64_t block_;
};

}  // namespace attnc::runtime
