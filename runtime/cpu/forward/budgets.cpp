#include "runtime/cpu/forward/budgets.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "runtime/cpu/tiles/quarantine.h"

namespace attnc::runtime {
namespace {

// The rest of the tolerance covers the rounding of the budgets' own sums.
constexpr float kUsableTolerance = 0.999f;

// The first limit fits any tile. On a real model, finer or higher limits leave out only 1% more.
constexpr float kSafeRank = 1.0f / abi::kMaxKeyBlock;
constexpr std::array<float, abi::RankArgs::kLimits> kRankLimits = {kSafeRank, 2 * kSafeRank,
                                                                   4 * kSafeRank, 8 * kSafeRank};

// A scattered value takes over twice as long to read, so a tile that needs more is kept whole.
constexpr float kMostKept = 0.5f;

/// Ranks are never negative, so their bits are in their order, and integers compare faster.
bool reaches(float rank, float limit) {
  return std::bit_cast<int32_t>(rank) >= std::bit_cast<int32_t>(limit);
}

int32_t count_reaching(std::span<const float> ranks, float limit) {
  int32_t count = 0;
  for (const float rank : ranks) count += reaches(rank, limit) ? 1 : 0;
  return count;
}

}  // namespace

Budgets::Budgets(Arena& arena, const Backend& backend, int64_t max_rows)
    : backend_(backend),
      budgets_(arena.take<float>(max_rows)),
      anchor_sums_(arena.take<float>(max_rows)),
      sums_(arena.take<float>(max_rows)),
      inverses_(arena.take<float>(abi::kFewRows)),
      ranks_(arena.take<float>(abi::kMaxKeyBlock)),
      kept_(arena.take<int32_t>(abi::kMaxKeyBlock)),
      every_key_(arena.take<int32_t>(abi::kMaxKeyBlock)) {}

void Budgets::begin(float tolerance, const Partial& anchors, const Partial& partial, int64_t rows) {
  tolerance_ = tolerance * kUsableTolerance;
  std::iota(every_key_, every_key_ + abi::kMaxKeyBlock, 0);
  for (int64_t r = 0; r < rows; ++r) {
    // Only a sink can be in the sum yet, and it is among the anchors.
    if (partial.sum[r] != 0) partial.sum[r] *= std::exp(partial.max[r] - anchors.max[r]);
    partial.max[r] = anchors.max[r];
    budgets_[r] = 0;
    anchor_sums_[r] = anchors.sum[r];
    sums_[r] = partial.sum[r];
  }
}

void Budgets::earn(Range rows, const Partial& partial, const float* rescale, float share,
                   bool has_anchors) const {
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const float factor = rescale[r - rows.begin];
    const float own = std::max(partial.sum[r] - (factor * sums_[r]), 0.0f);
    sums_[r] = partial.sum[r];
    anchor_sums_[r] *= factor;
    budgets_[r] = (factor * budgets_[r]) +
                  (tolerance_ * ((share * anchor_sums_[r]) + (has_anchors ? 0 : own)));
  }
}

std::span<const int32_t> Budgets::choose(const Tile& tile, const float* weights) const {
  const std::span<const int32_t> all(every_key_, tile.keys.size());
  const std::span budgets(budgets_ + tile.rows.begin, tile.rows.size());
  if (!are_finite(budgets.data(), tile.rows.size()) ||
      !are_finite(sums_ + tile.rows.begin, tile.rows.size()))
    return all;
  std::ranges::transform(budgets, inverses_, [](float budget) {
    return std::min(1 / budget, std::numeric_limits<float>::max());
  });
  std::array<float, kRankLimits.size()> costs{};
  call(backend_.kernels->rank, {weights, inverses_, kRankLimits.data(), ranks_, costs.data(),
                                i32(tile.rows.size()), i32(backend_.vectors_in(tile.keys.size()))});
  size_t best = costs.size() - 1;
  while (best > 0 && costs[best] > 1) --best;
  const float limit = kRankLimits[best];

  // A hidden key must not change the result, so a tile that may have one is never kept whole.
  const std::span<const float> ranks(ranks_, all.size());
  if (static_cast<float>(count_reaching(ranks, limit)) >
          kMostKept * static_cast<float>(all.size()) &&
      count_reaching(ranks, std::numeric_limits<float>::min()) == std::ssize(all))
    return all;
  for (float& budget : budgets) budget *= std::max(1 - costs[best], 0.0f);
  int32_t* end = kept_;
  const int32_t count = i32(ranks.size());
#pragma GCC unroll 4
  for (int32_t key = 0; key < count; ++key) {
    *end = key;
    end += reaches(ranks[key], limit) ? 1 : 0;
  }
  return {kept_, end};
}

}  // namespace attnc::runtime
