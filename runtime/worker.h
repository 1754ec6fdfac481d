// One thread's part: the loop that takes a work item through the generated kernels.
#pragma once

#include <cstdint>
#include <functional>

#include "runtime/key_block.h"
#include "runtime/lookahead.h"
#include "runtime/partial.h"
#include "runtime/query_rows.h"
#include "runtime/visibility.h"

namespace attnc::runtime {

/// Rows of a sequence that share a key head, as QueryRows numbers them, against some of its keys.
struct Item {
  Sequence sequence;
  Range heads, rows, keys;
};

/// A row's result depends on the tile and block boundaries alone. Those are fixed multiples counted
/// from the start of its sequence, so it does not matter how rows are divided into items.
class Worker {
 public:
  /// Carves scratch for items of up to `max_rows`. With no problem it can only be measured.
  Worker(Arena& arena, const Selection& selection, int64_t max_rows,
         const Problem* problem = nullptr);

  /// Begins an item: stages the queries of `rows`, which the caller has assigned.
  void begin(const abi::Products& products);

  /// Starts `partial` with no keys, and with the sinks if it is the first part of its rows.
  void reset(const Partial& partial, bool first) const;

  /// Folds the visible keys among `keys` into `partial`. `next` is what will probably follow.
  void fold(Range keys, const Partial& partial, const Item& next);

  /// Writes the output and the log-sum-exp.
  void finish(const Partial& partial);

  /// Visits each tile of weights that is not hidden. Dividing by `total.sum` normalises them.
  void sweep_weights(const std::function<void(const Tile&, const float*)>& visit);

  /// Writes the softmax weights of row r to `out[r]`, which the caller has zeroed.
  void write_weights(const void* const* out, attnc_dtype type);

  QueryRows rows;
  Partial total;  ///< For the caller to fold into,
  Partial part;   ///< and another, for the split keys of a few rows.

 private:
  template <class Visit>
  void for_each_tile(Range keys, const Item* next, Visit visit);
  void enter(Range block, Range keys, const Item* next);
  void announce_changeover(const Item& next);
  abi::Lookahead share_of_lookahead(const Tile& tile);
  void score(const Tile& tile);
  void softmax(const Tile& tile, const Partial& partial);
  void weigh(const Tile& tile, const Partial& partial);
  int32_t vectors_of(const Tile& tile) const {
    return i32(ceil_div(tile.keys.size(), kernels_.lanes));
  }

  const Selection& selection_;
  const abi::TargetKernels& kernels_;
  const Problem* problem_;
  const abi::Products* products_ = nullptr;
  int32_t steps_ = 0;  // that every tile takes
  int32_t headroom_ = 0;

  KeySource source_;
  KeyBlock block_;
  Lookahead lookahead_;
  float tile_pairs_ = 0;  // rows x keys in the block, if none is hidden
  Visibility visibility_;
  int64_t query_stride_;
  const void** pointers_;
  float *queries_, *scores_, *rescale_, *spare_;
};

}  // namespace attnc::runtime
