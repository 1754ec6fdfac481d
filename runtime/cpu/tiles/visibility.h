// Block skipping: which keys of a block a few rows can see, and what must be masked among them.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/key_block.h"
#include "runtime/cpu/tiles/mask_summary.h"
#include "runtime/cpu/tiles/query_rows.h"

namespace attnc::runtime {

/// Query rows of a work item against keys of a block. Keys that are in the lanes begin on a whole
/// vector.
struct Tile {
  Range rows, keys;
  int32_t steps = 0;  ///< The abi::Step bits that hide keys in it.
  const float* bias = nullptr;
  int32_t bias_stride = 0;
  const int32_t* key_positions = nullptr;  ///< Null unless the keys are chosen ones.
};

class Visibility {
 public:
  Visibility(Arena& arena, const Selection& selection, const Problem* problem,
             const QueryRows& rows);

  /// Lets it spare the tiles that the dense mask wholly hides or leaves as they are.
  void use(const MaskSummary* summary) { summary_ = summary; }

  void begin(Schedule schedule);
  /// Follows QueryRows::next_group. If all heads see the same keys, the last tile is not made
  /// again.
  void next_group();
  /// The nearest keys at which the schedule can cut a tile.
  int64_t below(int64_t key) const { return key & -grain_; }
  int64_t above(int64_t key) const { return below(key + grain_ - 1); }

  /// Makes a block of the chosen keys among `entries`, which it numbers on from the first entry.
  Range choose(const KeySource& source, Range entries);

  /// The keys that every row sees with no step, unless the dense mask has one. They are whole
  /// vectors.
  Range open_keys() const;
  /// Whether the dense mask is known to leave all the rows' scores of these keys as they are.
  bool leaves_alone(Range keys) const {
    return !has_mask_ || (summary_ && summary_->flags(rows_.sequence.index, rows_.query_range(),
                                                      keys) == abi::kSomeVisible);
  }

  /// A first look, by the band and the spec's mask. It may say kMixed of a tile that is not.
  abi::Visibility classify(Range rows, Range keys) const;

  /// The tile without the vectors of keys at either end that none of its rows sees. It is
  /// valid until the next call.
  const Tile& trim(Range rows, Range keys);

  /// Whether the last tile read the dense mask, as the next then probably will.
  bool has_read_bias() const { return (last_.steps & abi::kBias) != 0; }

  /// The tile with the problem's bias by distance in place of its own.
  Tile biased_by_distance(Tile tile);

 private:
  Tile make_tile(Range rows, Range keys);
  abi::Visibility classify_by_spec(Range rows, Range keys) const;
  void trim_by_spec(Tile& tile) const;
  void trim_by_dense_mask(Tile& tile);
  /// Points `pointers_` at the tile's part of the mask, and returns how many distinct rows it has.
  int64_t locate_dense_mask(const Tile& tile);
  bool is_a_bias(const Tile& tile) const;
  /// Points the tile at the mask itself, if `adjust` can read it there.
  bool find_bias(Tile& tile, int64_t count) const;
  /// These two make the tile's bias from that many of `pointers_`.
  void widen_dense_mask(Tile& tile, int64_t count) const;
  void transpose_bias(Tile& tile, attnc_dtype type, int64_t count, float* to) const;
  void scan_dense_mask(Tile& tile, int64_t count) const;
  const int32_t* positions_of(Range keys) const { return chosen_ + (keys.begin - first_chosen_); }
  /// Copies the elements of a row of the mask at a tile's chosen keys.
  const void* gather_mask(const void* row, const Tile& tile, int64_t r) const;

  const abi::TargetKernels& kernels_;
  const attnc_library& library_;
  const Problem* problem_;
  const QueryRows& rows_;
  const MaskSummary* summary_ = nullptr;
  bool has_mask_ = false, is_short_ = false;
  int64_t stride_ = abi::kScoreStride, grain_;
  const void** pointers_;
  float *bias_, *gathered_;
  int32_t *flags_, *chosen_;
  int64_t first_chosen_ = 0;
  bool repeats_ = false;
  Range last_block_;
  Tile last_;
};

}  // namespace attnc::runtime
