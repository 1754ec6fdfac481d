// The values that a tile has kept, with their weights. They wait here while they are prefetched.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/cpu/tiles/key_block.h"
#include "runtime/cpu/tiles/visibility.h"

namespace attnc::runtime {

class KeptValues {
 public:
  KeptValues(Arena& arena, const Selection& selection);

  /// Readies it for walks over the values of this tensor.
  void begin(const attnc_tensor& values);

  /// Copies what the weighted sum needs of the `kept` keys of a tile, which count from its first.
  void hold(const Tile& tile, std::span<const int32_t> kept, const float* weights,
            const float* rescale, const abi::Operand& values);

  bool is_held() const { return !rows_.empty(); }
  Range rows() const { return rows_; }
  Range keys() const { return keys_; }
  std::span<const void* const> table() const { return {table_, table_ + (is_held() ? count_ : 0)}; }
  /// How far from its start a value may reach, if it is prefetched in whole cache lines.
  int64_t reach() const { return reach_; }

  /// Returns the arguments of the weighted sum that concern it, and then holds nothing.
  abi::WeightedSumArgs release();

 private:
  const Backend& backend_;
  int64_t width_, reach_ = 0, count_ = 0, padded_count_ = 0;
  bool has_scales_ = false;
  Range rows_, keys_;
  const void** table_;
  float *weights_, *rescale_, *scales_, *zeros_;
};

}  // namespace attnc::runtime
