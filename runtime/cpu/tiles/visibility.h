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

/// Query rows of a work item against keys of a block. The keys begin on a whole vector.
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

  /// Makes a block of the chosen keys among `entries`, which it numbers on from the first entry.
  Range choose(const KeySource& source, Range entries);

  /// A first look, by the band and the spec's mask. It may say kMixed of a tile that is not.
  abi::Visibility classify(Range rows, Range keys) const;

  /// The tile without the vectors of keys at either end that none of its rows sees. Its bias is
  /// valid until the next call.
  Tile trim(Range rows, Range keys);

  /// The tile with the problem's bias by distance in place of its own.
  Tile biased_by_distance(Tile tile);

 private:
  abi::Visibility classify_by_spec(Range rows, Range keys) const;
  void trim_by_spec(Tile& tile) const;
  void trim_by_dense_mask(Tile& tile);
  int64_t load_dense_mask(const Tile& tile);
  const int32_t* positions_of(Range keys) const { return chosen_ + (keys.begin - first_chosen_); }
  /// Copies the elements of a row of the mask at a tile's chosen keys.
  const void* gather_mask(const void* row, const Tile& tile, int64_t r) const;

  const abi::TargetKernels& kernels_;
  const attnc_library& library_;
  const Problem* problem_;
  const QueryRows& rows_;
  const MaskSummary* summary_ = nullptr;
  int64_t stride_;
  const void** pointers_;
  float *bias_, *gathered_;
  int32_t *flags_, *chosen_;
  int64_t first_chosen_ = 0;
};

}  // namespace attnc::runtime
