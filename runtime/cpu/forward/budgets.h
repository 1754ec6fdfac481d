// How much weight each row may still leave out, and so which of a tile's values must be read.
//
// A row may leave out the tolerance's share of its total, which is not known until its last key. So
// it earns its budget as it goes, from two parts of that total. One is each tile's own weights. The
// other is the weights of its *anchors*, the first keys and the latest, which in real models hold
// most of it. Those are scored first, and each tile is paid its share of them. No weight is counted
// twice, so the bound holds however the keys are split among threads.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/cpu/tiles/partial.h"
#include "runtime/cpu/tiles/visibility.h"

namespace attnc::runtime {

class Budgets {
 public:
  Budgets(Arena& arena, const Backend& backend, int64_t max_rows);

  /// Starts a walk, which has no keys in `partial` yet. It takes on the maximum of `anchors`, so
  /// that their weights are on one scale.
  void begin(float tolerance, const Partial& anchors, const Partial& partial, int64_t rows);

  /// Follows a tile's softmax. Its rows earn `share` of their anchors' weights, and the tile's own
  /// unless it `has_anchors`.
  void earn(Range rows, const Partial& partial, const float* rescale, float share,
            bool has_anchors) const;

  /// Returns the keys that must be read, counted from the tile's first, and charges for the rest.
  std::span<const int32_t> choose(const Tile& tile, const float* weights) const;

 private:
  const Backend& backend_;
  float tolerance_ = 0;
  float *budgets_, *anchor_sums_, *sums_;  // These are on the scale of the running maximum.
  float *inverses_, *ranks_;
  int32_t *kept_, *every_key_;
};

}  // namespace attnc::runtime
