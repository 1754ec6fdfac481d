// The walk that every operation shares: a work item's visible tiles, and their logits.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "runtime/cpu/tiles/key_block.h"
#include "runtime/cpu/tiles/lookahead.h"
#include "runtime/cpu/tiles/partial.h"
#include "runtime/cpu/tiles/query_rows.h"
#include "runtime/cpu/tiles/rounds.h"
#include "runtime/cpu/tiles/visibility.h"

namespace attnc::runtime {

/// Rows of a sequence, as QueryRows numbers them, against some of its keys.
struct Item {
  Sequence sequence;
  Range heads, rows, keys;

  Range queries() const { return {rows.begin / heads.size(), ceil_div(rows.end, heads.size())}; }
};

/// A row's result depends on the tile and block boundaries alone. Those are fixed multiples counted
/// from the start of its sequence, so it does not matter how rows are divided into items.
class Scorer {
 public:
  /// Carves scratch for items of up to `max_rows`. With no problem it can only be measured.
  Scorer(Arena& arena, const Selection& selection, int64_t max_rows, const Problem* problem);

  /// Starts `partial` with no keys, and with the sinks if it is the first part of its rows.
  void reset(const Partial& partial, bool first) const;

  void use(const MaskSummary* summary) { visibility_.use(summary); }

  QueryRows rows;

 protected:
  /// Begins an item: stages the queries of `rows`, which the caller has assigned. Decode takes
  /// queries and weights in f32, whatever its arithmetic.
  void begin(abi::Kernel<abi::ScoreArgs> score, const abi::Blocking& blocking,
             Arithmetic arithmetic, Schedule schedule = Schedule::kStaged);

  /// Begins the item with the same rows of the next key head.
  void next_group();
  /// Has the products of `items` such items prefetch all of `next`, and nothing else.
  void look_ahead_to(const Item& next, int64_t items);

  /// Block by block, in the order of their Rounds. `next` is what will probably follow, if known.
  template <class Visit>
  void for_each_tile(Range keys, KeyBlock::Use use, const Item* next, Visit visit);

  /// Whether a sum over the keys, with a row for each of the item's, took a term that is not
  /// finite.
  bool is_spoilt(const Partial& partial) const;

  /// Leaves the logits in `scores_`, and if asked, their derivatives by the scores. A careful walk
  /// also notes them in `hidden_`.
  void score(const Tile& tile, float* derivatives = nullptr);
  abi::AdjustArgs adjust_args(const Tile& tile, Range keys, int32_t steps) const;
  /// Turns a tile's logits into weights, and adds them to the maximum and the sum.
  void softmax(const Tile& tile, const Partial& partial);
  /// Each row's maximum and sum, over all its keys.
  void find_max_and_sum(const Partial& partial, KeyBlock::Use use);
  /// Writes `scores_` after dropout.
  void drop(const Tile& tile, float* kept) const;

  /// Returns a tile of weights as the words of this item's arithmetic, along its rows.
  void* as_words(const Tile& tile, float* weights, const float* value_ranges = nullptr);

  /// Points `pointers_` at this item's rows of a tensor that is shaped as q is.
  StoredRows locate(const attnc_tensor& tensor);
  /// Pads the first `count` of `pointers_` to whole vectors, with rows of zeros.
  void pad_pointers(int64_t count);

  /// The two parts of `query_factor_`. Only a power of two can go into the words of bf16 queries
  /// without rounding them a second time.
  struct QueryFactors {
    float in_words, in_scales;
  };
  QueryFactors query_factors(Arithmetic arithmetic) const;

  /// The part of a tile's share that goes to its product over keys or values of this `width`.
  abi::Lookahead share_of_lookahead(const Tile& tile, int64_t width) {
    return lookahead_.take(static_cast<float>(tile.rows.size() * tile.keys.size() * width) / work_);
  }
  int32_t vectors_of(const Tile& tile) const {
    return i32(selection_.backend.vectors_in(tile.keys.size()));
  }

  /// The `rows` and `vectors` of some of a tile's keys, as the schedule's kernels count them.
  struct Extent {
    int32_t rows, vectors;
  };
  Extent extent_of(const Tile& tile, Range keys) const {
    const auto [down, across] =
        is_short() ? std::pair(keys, tile.rows) : std::pair(tile.rows, keys);
    return {i32(down.size()), i32(selection_.backend.vectors_in(across.size()))};
  }
  bool is_short() const { return schedule_ == Schedule::kShort; }

  const Selection& selection_;
  const abi::TargetKernels& kernels_;
  const Problem* problem_;
  KeySource source_;
  KeyBlock block_;
  const void** pointers_;
  Staged queries_;
  float *scores_, *rescale_;
  float* spec_inputs_ = nullptr;  ///< If set, derivatives come with what the spec took as `s`.
  float* weight_scales_;          ///< Those of the last `as_words`.
  abi::DecodeScratch decode_scratch_;
  Schedule schedule_ = Schedule::kStaged;
  Arithmetic arithmetic_ = Arithmetic::f32;  ///< Of what is staged.
  float query_factor_ = 1;                   ///< The part of the scale that `queries_` includes.
  abi::Steps steps_{};                       ///< Those that every tile takes.
  int32_t headroom_ = 0;
  bool careful_ = false;  ///< See quarantine.h.
  HiddenPairs hidden_;

 private:
  void stage_queries();
  /// These two give the scores back what a cache has taken out of its keys.
  void score_centres();
  void add_centre_scores(const Tile& tile) const;
  void hide_outside_band(const Tile& tile);
  void adjust(const Tile& tile, Range keys, int32_t steps, float* derivatives);
  /// Calls `enter` before the first visible tile of a block, and `visit` on each.
  template <class Enter, class Visit>
  void visit_block(Range readers, Range block, Enter enter, Visit visit);
  /// The walk over those of `keys` that rows with this band may see.
  Rounds rounds_of(const Sequence& sequence, Range band, Range keys) const;
  /// Returns the block of the chosen keys among `entries`.
  Range choose(Range entries);
  /// Readies the lookahead of round `n`. Where it can, it moves the last round's.
  void look_ahead(const Rounds& rounds, int64_t n, KeyBlock::Use use, const Item* next);
  void write_lookahead(const Rounds& rounds, int64_t n, KeyBlock::Use use, const Item* next);
  void prefetch_rows(const Item& next, Range block, float pairs_in_block, Range keys);
  /// These add a tensor that is shaped as q is, and the dense mask.
  void prefetch(const attnc_tensor& t, const Sequence& s, Range heads, Range queries);
  void prefetch_mask(const Sequence& s, Range heads, Range queries, Range keys);
  /// About how many pairs of a row and one of `keys` are inside the band.
  float pairs_among(Range keys) const;
  float work_of(float pairs, bool with_values) const {
    const Signature& s = selection_.signature;
    return std::max(pairs, 1.0f) * static_cast<float>(s.dim + (with_values ? s.value_dim : 0));
  }

  abi::Kernel<abi::ScoreArgs> score_ = nullptr;
  abi::Kernel<abi::SoftmaxArgs> softmax_ = nullptr;
  const abi::TileSteps* tile_steps_ = nullptr;
  abi::Blocking blocking_{};
  Lookahead lookahead_;
  bool has_lookahead_ = false;  // Whether one list serves the whole walk.
  Range listed_;                // The first block of the round that the list has.
  int64_t run_bytes_ = 0;
  float work_ = 1;  // The multiply-adds of the products that the list is spread over.
  const float* centres_ = nullptr;
  Visibility visibility_;
  float *spare_, *weight_words_, *zeros_, *centre_scores_, *wide_query_;
};

template <class Visit>
void Scorer::for_each_tile(Range keys, KeyBlock::Use use, const Item* next, Visit visit) {
  const Rounds rounds = rounds_of(rows.sequence, rows.seen_by_any(rows.all()), keys);
  listed_ = {};
  const Range open =
      schedule_ == Schedule::kDecode && !careful_ ? visibility_.open_keys() : Range{};
  for (int64_t n = 0; n < rounds.count(); ++n) {
    bool prefetching = has_lookahead_;
    const auto start_prefetching = [&] {
      if (!std::exchange(prefetching, true)) look_ahead(rounds, n, use, next);
    };
    for (const Range block : rounds[n]) {
      if (block.empty()) continue;
      // Memory idles between decode's products, so its usual block takes the shortest way.
      const bool is_open = (block & open) == block && visibility_.leaves_alone(block);
      for (int64_t head = rows.key_heads.begin; head < rows.key_heads.end; ++head) {
        if (is_open) {
          block_.move_to(source_, head, block, use);
          start_prefetching();
          visit(Tile{rows.reading(head), block});
          continue;
        }
        const auto enter = [&] {
          block_.load(source_, head, block, use, schedule_, arithmetic_, careful_);
          start_prefetching();
        };
        visit_block(rows.reading(head), source_.indices ? choose(block) : block, enter, visit);
      }
    }
  }
}

template <class Enter, class Visit>
void Scorer::visit_block(Range readers, Range block, Enter enter, Visit visit) {
  if (visibility_.classify(readers, block) == abi::kHidden) return;
  bool entered = false;
  readers.for_each(blocking_.tile_rows, [&](Range tall) {
    const abi::Visibility seen = visibility_.classify(tall, block);
    if (seen == abi::kHidden) return;
    // Where an edge crosses the block, lower tiles follow it more closely.
    tall.for_each(seen == abi::kMixed ? blocking_.edge_rows : blocking_.tile_rows, [&](Range low) {
      const Tile& tile = visibility_.trim(low, block);
      if (tile.keys.empty()) return;
      if (!std::exchange(entered, true)) enter();
      visit(tile);
    });
  });
}

}  // namespace attnc::runtime
