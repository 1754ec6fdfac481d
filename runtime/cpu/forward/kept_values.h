// The weighted sums of the values that tiles have kept.
//
// Scattered rows arrive fastest when each is prefetched a fixed number of rows before it is read.
// That reaches into the next tile, so each tile's sum waits until the next has chosen its values.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/cpu/tiles/key_block.h"
#include "runtime/cpu/tiles/partial.h"
#include "runtime/cpu/tiles/visibility.h"

namespace attnc::runtime {

class KeptValues {
 public:
  KeptValues(Arena& arena, const Selection& selection);

  /// Readies it to add some of `values` to `partial`.
  void begin(const KeyRows& values, const Partial& partial, const abi::DecodeScratch& scratch);

  /// Takes the `kept` keys of a tile, which count from its first.
  void add(const Tile& tile, std::span<const int32_t> kept, const float* weights,
           const float* rescale, const abi::Operand& values);

  /// Adds the tile that still waits.
  void finish();

 private:
  struct Copy {
    uintptr_t* lists;  ///< One for each stream of prefetches. The first is also the row table.
    float *weights, *rescale, *scales;
  };
  static constexpr int64_t kMostLead = 128;
  static constexpr int64_t kListStride = abi::odd_lines(abi::kMaxKeyBlock + kMostLead);

  /// Adds the waiting tile, whose product prefetches its lists up to the entry `end`.
  void add_waiting(int64_t end);
  void prefetch_now(std::span<const uintptr_t> rows) const;

  const Selection& selection_;
  std::array<Copy, 2> copies_{};  // The first is the waiting tile's.
  float* zeros_;
  abi::WeightedSumArgs waiting_{};
  int64_t prefetched_ = 0;  // of its rows
  float* output_ = nullptr;
  int64_t lines_ = 0;  // that a value may touch
  int64_t lead_ = 0;   // in rows
  int32_t shift_ = 0;
  bool has_scales_ = false;
};

}  // namespace attnc::runtime
