// One thread's part of the forward pass.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "runtime/cpu/forward/budgets.h"
#include "runtime/cpu/forward/kept_values.h"
#include "runtime/cpu/forward/scored_tiles.h"
#include "runtime/cpu/tiles/scorer.h"

namespace attnc::runtime {

class ForwardWorker : public Scorer {
 public:
  ForwardWorker(Arena& arena, const Selection& selection, int64_t max_rows,
                const Problem* problem = nullptr);

  /// Begins the item of `rows`, which the caller has assigned.
  void begin(const abi::Products& products);

  /// Resets `partial`, and folds the visible keys among `keys` into it. `next` is what will
  /// probably follow.
  void fold(Range keys, const Partial& partial, bool first, const Item& next);

  /// Folds and finishes this item, and then the same rows of the next key heads, `items` in all.
  /// `next` is the whole of the run that will probably follow.
  void take_run(int64_t items, const Item& next);

  /// Writes the output and the log-sum-exp.
  void finish(const Partial& partial);

  /// Visits each tile of weights that is not hidden. Dividing by `total.sum` normalises them.
  template <class Visit>
  void sweep_weights(Visit visit);

  /// Writes the softmax weights of row r to `out[r]`, which the caller has zeroed.
  void write_weights(const void* const* out, attnc_dtype type);

  Partial total;  ///< For the caller to fold into,
  Partial part;   ///< and another, for the split keys of a few rows.

 private:
  /// Leaves a tile's weights in `scores_`, after any dropout.
  void weights_of(const Tile& tile, const Partial& partial);
  void add_values(const Tile& tile, const Partial& partial);

  abi::Lookahead lookahead_for_values(const Tile& tile);
  bool streams_from_cache();

  // These are in omitting_walk.cpp.
  struct Search {
    Range between;  ///< No anchor is among these keys.
    int64_t found;
  };
  void fold_omitting(Range keys, const Partial& partial, const Item& next);
  /// Makes `anchors_` and `searches_`, unless they are already this item's.
  void score_anchors(Range band);
  /// Takes a tile's logits through the softmax, and returns the keys whose values it needs.
  std::span<const int32_t> choose_values(const Tile& tile, const Partial& partial);
  /// Chooses and adds the values of every tile of `scored_`.
  void weigh_scored(const Partial& partial);
  void add_chosen_at_once(const Tile& tile, std::span<const int32_t> kept, const Partial& partial);

  float* saved_weights_;  // for a careful walk
  abi::Kernel<abi::WeightedSumArgs> weighted_sum_ = nullptr;
  bool has_same_streams_ = true;   // Whether it can read the lists that are cut for the scores.
  std::optional<bool> is_cached_;  // The first item that asks answers for the whole call.
  Budgets budgets_;
  KeptValues kept_;
  ScoredTiles scored_;
  int64_t lead_of_whole_ = 0;  // The tiles of this walk that needed every value, less the others.
  Partial anchors_;
  Search* searches_;                         // Each key head's is at its first row.
  std::pair<int64_t, Range> anchored_item_;  // its sequence and heads
};

// Against each row's final maximum, the second pass makes every block's weights comparable.
template <class Visit>
void ForwardWorker::sweep_weights(Visit visit) {
  find_max_and_sum(total, KeyBlock::kForward);
  reset(part, false);
  std::copy_n(total.max, rows.count, part.max);
  for_each_tile({0, rows.sequence.kv_length}, KeyBlock::kForward, nullptr, [&](const Tile& tile) {
    weights_of(tile, part);
    visit(tile, scores_);
  });
}

}  // namespace attnc::runtime
