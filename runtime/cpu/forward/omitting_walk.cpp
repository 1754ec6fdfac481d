// Decode's walk under a tolerance.
//
// Which values a tile needs is known only after its softmax, and memory is slow to start again
// after each pause for that choice. So the walk scores many tiles first, in one unbroken read of
// their keys, and then returns to them for their values. Where nearly every value is needed, they
// arrive faster beside their keys. Both orders give the same bits.
#include <algorithm>
#include <cmath>

#include "runtime/cpu/forward/worker.h"

namespace attnc::runtime {
namespace {

constexpr int64_t kFirstAnchors = 16;
constexpr int64_t kLatestAnchors = 48;

// A mask may hide the last keys, as llama.cpp's hides its padding, so the latest are searched for.
constexpr int64_t kAnchorStep = 64;
constexpr int64_t kAnchorSteps = 8;

}  // namespace

// Each key head has its own search, so a stripe's other heads do not change its anchors.
void ForwardWorker::score_anchors(Range band) {
  const std::pair item(rows.sequence.index, rows.head_range);
  if (std::exchange(anchored_item_, item) == item) return;
  reset(anchors_, true);
  const auto add = [&](const Tile& tile) {
    score(tile);
    softmax(tile, anchors_);
  };
  const int64_t first = round_down(band.begin, kFirstAnchors);
  for_each_tile({first, first + kFirstAnchors}, KeyBlock::kScores, nullptr, add);

  std::fill_n(searches_, rows.count, Search{{first + kFirstAnchors, band.end}, 0});
  int64_t searching = rows.key_heads.size();
  for (int64_t step = 0; step < kAnchorSteps && searching > 0; ++step) {
    const Range keys = band.piece((band.last() / kAnchorStep) - step, kAnchorStep);
    for_each_tile(keys, KeyBlock::kScores, nullptr, [&](const Tile& tile) {
      Search& search = searches_[tile.rows.begin];
      if (search.found >= kLatestAnchors) return;
      add(tile);
      search.between.end = keys.begin;
      search.found += tile.keys.size();
      if (search.found >= kLatestAnchors) --searching;
    });
  }
}

void ForwardWorker::fold_omitting(Range keys, const Partial& partial, const Item& next) {
  score_anchors(problem_->band(rows.sequence));
  budgets_.begin(problem_->args.tolerance, anchors_, partial, rows.count);
  kept_.begin(source_.values, partial, decode_scratch_);
  // The last walk predicts this one. The quarantine holds only one tile's rows, so they cannot
  // wait.
  if (std::exchange(lead_of_whole_, 0) > 0 || careful_) {
    for_each_tile(keys, KeyBlock::kForward, &next, [&](const Tile& tile) {
      score(tile);
      add_chosen_at_once(tile, choose_values(tile, partial), partial);
    });
    return;
  }
  float* const own_scores = scores_;
  for_each_tile(keys, KeyBlock::kScores, &next, [&](const Tile& tile) {
    scores_ = scored_.add(tile);
    score(tile);
    if (scored_.is_full()) weigh_scored(partial);
  });
  weigh_scored(partial);
  scores_ = own_scores;
}

std::span<const int32_t> ForwardWorker::choose_values(const Tile& tile, const Partial& partial) {
  softmax(tile, partial);
  const Range band = problem_->band(rows.sequence);
  const bool has_anchors = (tile.keys & searches_[tile.rows.begin].between) != tile.keys;
  budgets_.earn(tile.rows, partial, rescale_,
                static_cast<float>((tile.keys & band).size()) / static_cast<float>(band.size()),
                has_anchors);
  const std::span<const int32_t> kept = budgets_.choose(tile, scores_);
  lead_of_whole_ += std::ssize(kept) == tile.keys.size() ? 1 : -1;
  return kept;
}

void ForwardWorker::weigh_scored(const Partial& partial) {
  scored_.drain([&](const Tile& tile, float* scores) {
    scores_ = scores;
    const std::span<const int32_t> kept = choose_values(tile, partial);
    block_.values.move_to(source_, rows.key_head_of(tile.rows.begin), tile.keys);
    kept_.add(tile, kept, scores_, rescale_, block_.values.in_place(tile.keys.begin));
  });
  kept_.finish();
}

void ForwardWorker::add_chosen_at_once(const Tile& tile, std::span<const int32_t> kept,
                                       const Partial& partial) {
  if (std::ssize(kept) == tile.keys.size()) {
    add_values(tile, partial);
    return;
  }
  kept_.add(tile, kept, scores_, rescale_, block_.values.in_place(tile.keys.begin));
  kept_.finish();
  if (!careful_) return;
  for (int32_t key = 0; key < tile.keys.size(); ++key) {
    if (!std::ranges::binary_search(kept, key)) hidden_.hide(key);
  }
  block_.quarantine.add(scores_, hidden_, partial.values);
}

}  // namespace attnc::runtime
