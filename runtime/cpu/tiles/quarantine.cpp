#include "runtime/cpu/tiles/quarantine.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "runtime/base/tensor.h"

namespace attnc::runtime {

// Only the highest exponent carries into the sign. Unlike a comparison, this is vectorised.
bool are_finite(const float* numbers, int64_t count) {
  uint32_t carries = 0;
  for (int64_t n = 0; n < count; ++n)
    carries |= (std::bit_cast<uint32_t>(numbers[n]) & 0x7F800000) + 0x00800000;
  return carries >> 31 == 0;
}

HiddenPairs::HiddenPairs(Arena& arena, const Selection& selection)
    : backend_(selection.backend), is_hidden_(arena.take<bool>(selection.tile_size())) {}

template <class Visit>
void HiddenPairs::for_each_pair(Visit visit) const {
  const int64_t width = is_short_ ? keys.size() : backend_.padded(keys.size());
  for (int64_t row = 0; row < rows.size(); ++row) {
    for (int64_t key = 0; key < width; ++key) visit(pair_at(row, key));
  }
}

void HiddenPairs::note(Range tile_rows, Range tile_keys, const float* logits, bool is_short) {
  is_short_ = is_short;
  rows = tile_rows;
  keys = tile_keys;
  for_each_pair([&](int64_t pair) { is_hidden_[pair] = logits[pair] == -INFINITY; });
}

void HiddenPairs::clear(float* pairs) const {
  for_each_pair([&](int64_t pair) { pairs[pair] = has(pair) ? 0 : pairs[pair]; });
}

Quarantine::Quarantine(Arena& arena, const Backend& backend, Rows kind, int64_t capacity,
                       int64_t width)
    : backend_(backend),
      kind_(kind),
      rows_(arena.take<const void*>(backend.padded(capacity))),
      sifted_rows_(arena.take<const void*>(backend.padded(capacity))),
      sifted_scales_(arena.take<float>(backend.padded(capacity))),
      wide_(arena.take<float>(backend.padded(width))),
      zeros_(arena.take<float>(width)) {}

StoredRows Quarantine::sift(const StoredRows& stored, int64_t first, float factor) {
  stored_ = stored;
  first_ = first;
  factor_ = factor;
  std::fill_n(zeros_, stored.width, 0.0f);
  for (int64_t row = 0; row < backend_.padded(stored.count); ++row) {
    rows_[row] = stored.rows[row];
    const bool passes = are_finite(widen(row), stored.width);
    sifted_rows_[row] = passes ? rows_[row] : zeros_;
    if (stored.type == ATTNC_I8) sifted_scales_[row] = passes ? stored.scales[row] : 0;
  }
  return {sifted_rows_, stored.type, stored.count, stored.width, sifted_scales_};
}

const float* Quarantine::widen(int64_t row) const {
  call(backend_.kernels->widen[kernel_type(stored_.type)],
       {.rows = rows_ + row,
        .scales = stored_.scales ? stored_.scales + row : nullptr,
        .tile = wide_,
        .factor = factor_,
        .stride = i32(backend_.padded(stored_.width)),
        .count = 1,
        .width = i32(stored_.width)});
  return wide_;
}

void Quarantine::add(const float* pairs, const HiddenPairs& hidden, float* total) const {
  const bool of_keys = kind_ == kKeys;
  const Range terms = of_keys ? hidden.keys : hidden.rows;
  const Range sums = of_keys ? hidden.rows : hidden.keys;
  for (int64_t t = 0; t < terms.size(); ++t) {
    const int64_t held = terms.begin + t - first_;
    if (sifted_rows_[held] != zeros_) continue;
    const float* const row = widen(held);
    for (int64_t s = 0; s < sums.size(); ++s) {
      const int64_t pair = of_keys ? hidden.pair_at(s, t) : hidden.pair_at(t, s);
      if (hidden.has(pair)) continue;
      float* const sum = total + ((sums.begin + s) * backend_.padded(stored_.width));
      std::transform(sum, sum + stored_.width, row, sum,
                     [weight = pairs[pair]](float prior, float x) { return prior + (weight * x); });
    }
  }
}

}  // namespace attnc::runtime
