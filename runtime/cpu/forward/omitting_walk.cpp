// Decode's walk under a tolerance.
//
// Which values a tile needs is known only after its softmax, and scattered rows are slow to arrive.
// So the values lag one tile behind the scores. They are prefetched during the next tile's scores,
// beside the keys that follow it, and memory serves the two at once.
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

// After so many blocks that were read whole, the next is expected to be.
constexpr int64_t kStreak = 2;

// A quarter of a tile's time is outside its products, and a burst before each step keeps memory
// busy.
constexpr int64_t kBursts = 4;
constexpr int64_t kBurstLines = 32;

}  // namespace

// Each key head has its own search, so a stripe's other heads do not change its anchors.
void ForwardWorker::score_anchors(Range band) {
  const std::pair item(rows.sequence.index, rows.head_range);
  if (std::exchange(anchored_item_, item) == item) return;
  kept_.begin(problem_->args.v);
  reset(anchors_, true);
  const auto add = [&](const Tile& tile) {
    score(tile);
    softmax(tile, anchors_);
  };
  const int64_t first = round_down(band.begin, kFirstAnchors);
  for_each_tile({first, first + kFirstAnchors}, KeyBlock::kForward, nullptr, add);

  std::fill_n(searches_, rows.count, Search{{first + kFirstAnchors, band.end}, 0});
  int64_t searching = rows.key_heads.size();
  for (int64_t step = 0; step < kAnchorSteps && searching > 0; ++step) {
    const Range keys = band.piece((band.last() / kAnchorStep) - step, kAnchorStep);
    for_each_tile(keys, KeyBlock::kForward, nullptr, [&](const Tile& tile) {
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
  const Range band = problem_->band(rows.sequence);
  begin_lookahead(1);
  score_anchors(band);
  budgets_.begin(problem_->args.tolerance, anchors_, partial, rows.count);
  for_each_tile(keys, KeyBlock::kForward, nullptr, [&](const Tile& tile) {
    prefetch_now(kBurstLines);
    look_past(tile, keys_after(tile, keys & band, next));
    weights_of(tile, partial);
    add_kept_values(partial);

    const bool has_anchors = (tile.keys & searches_[tile.rows.begin].between) != tile.keys;
    budgets_.earn(tile.rows, partial, rescale_,
                  static_cast<float>((tile.keys & band).size()) / static_cast<float>(band.size()),
                  has_anchors);
    prefetch_now(kBurstLines);
    const std::span<const int32_t> kept = budgets_.choose(tile, scores_);
    prefetch_now(kBurstLines);
    const bool is_whole = std::ssize(kept) == tile.keys.size();
    whole_tiles_ = is_whole ? whole_tiles_ + 1 : 0;
    // The values of such a streak were prefetched with their keys.
    if (whole_tiles_ > (kStreak + 1) * rows.key_heads.size()) {
      add_values(tile, partial);
      return;
    }
    kept_.hold(tile, kept, scores_, rescale_, block_.values.in_place(tile.keys.begin));
    prefetch_now(kBurstLines);
    if (careful_) add_kept_values_with_care(tile, kept, partial);
  });
  if (!kept_.is_held()) return;
  begin_lookahead(kept_.reach()).add(kept_.table(), kept_.reach());
  end_lookahead({1, 0});
  add_kept_values(partial);
}

// Each key head of a stripe takes its part of the next block, for all of the stripe's heads.
ForwardWorker::KeysAhead ForwardWorker::keys_after(const Tile& tile, Range keys,
                                                   const Item& next) const {
  Range key_heads = rows.key_heads;
  const Sequence* sequence = &rows.sequence;
  Range block = keys.piece((tile.keys.begin / abi::kMaxKeyBlock) + 1, abi::kMaxKeyBlock);
  if (block.empty()) {
    key_heads = problem_->extents.key_heads_of(next.heads);
    sequence = &next.sequence;
    keys = next.keys & problem_->band(*sequence);
    block = keys.piece(keys.begin / abi::kMaxKeyBlock, abi::kMaxKeyBlock);
  }
  const auto part_at = [&](int64_t row) {
    return block.begin + (std::max<int64_t>(block.size(), 0) * row / rows.count);
  };
  return {{*problem_, *sequence, key_heads.begin},
          key_heads.size(),
          {part_at(tile.rows.begin), part_at(tile.rows.end)}};
}

// The kept values are due after the scores, so they come first in as many streams as that takes.
void ForwardWorker::look_past(const Tile& tile, const KeysAhead& ahead) {
  const auto& [source, stripe, keys] = ahead;
  const std::span<const void* const> values = kept_.table();
  const bool expects_whole = whole_tiles_ >= kStreak * rows.key_heads.size();
  Lookahead& list =
      begin_lookahead(values.empty() ? source.run_bytes(abi::kMaxKeyBlock, stripe) : kept_.reach());
  const int64_t count = std::ssize(values);
  const int64_t parts = ceil_div(streams() * count, abi::kMaxKeyBlock);
  const int64_t each = (count + abi::kMaxKeyBlock) / streams();
  int64_t key = keys.begin;
  for (int64_t part = 0; part < parts; ++part) {
    const Range some = Range{0, count}.piece(part, ceil_div(count, parts));
    if (!some.empty()) list.add(values.subspan(some.begin, some.size()), kept_.reach());
    const int64_t end = std::min(key + ((each - some.size()) / stripe), keys.end);
    source.prefetch(problem_->args.k, {std::exchange(key, end), end}, stripe, list);
  }
  source.prefetch(problem_->args.k, {key, keys.end}, stripe, list);
  if (expects_whole && !problem_->values_are_in_keys())
    source.prefetch(problem_->args.v, keys, stripe, list);
  source.prefetch_scales(keys, stripe, list);
  const int64_t summed = expects_whole ? tile.keys.size() : count;
  const auto in_bursts = static_cast<float>(expects_whole ? 0 : kBursts * kBurstLines);
  const float in_products = std::max(1 - (in_bursts / static_cast<float>(list.lines() + 1)), 0.5f);
  const float of_a_key = in_products / static_cast<float>(tile.keys.size() + summed);
  end_lookahead(
      {of_a_key * static_cast<float>(tile.keys.size()), of_a_key * static_cast<float>(summed)});
}

void ForwardWorker::add_kept_values(const Partial& partial) {
  if (!kept_.is_held()) return;
  const Tile tile = {kept_.rows(), kept_.keys()};
  abi::WeightedSumArgs args = kept_.release();
  args.ahead = lookahead_for_values(tile);
  args.output = partial.values + (tile.rows.begin * partial.stride);
  args.scratch = decode_scratch_;
  call(weighted_sum_, args);
}

// The quarantine holds only this tile's rows, so they cannot wait.
void ForwardWorker::add_kept_values_with_care(const Tile& tile, std::span<const int32_t> kept,
                                              const Partial& partial) {
  add_kept_values(partial);
  for (int32_t key = 0; key < tile.keys.size(); ++key) {
    if (!std::ranges::binary_search(kept, key)) hidden_.hide(key);
  }
  block_.quarantine.add(scores_, hidden_, partial.values);
}

}  // namespace attnc::runtime
