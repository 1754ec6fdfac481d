// Half-open ranges, and rounding.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>

namespace attnc::runtime {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t round_down(int64_t a, int64_t b) { return a / b * b; }

/// Narrows a value that validation has already shown to fit.
constexpr int32_t i32(std::integral auto value) { return static_cast<int32_t>(value); }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  int64_t last() const { return end - 1; }

  bool operator==(const Range&) const = default;
  Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  /// Cuts the range at the multiples of `step`, and returns the piece that starts at or after
  /// `index * step`. The first piece therefore has the index `begin / step`.
  Range piece(int64_t index, int64_t step) const {
    return *this & Range{index * step, (index + 1) * step};
  }

  /// Calls `visit` with each piece.
  template <class Visit>
  void for_pieces(int64_t step, Visit visit) const {
    if (empty()) return;
    for (int64_t index = begin / step; index * step < end; ++index) visit(piece(index, step));
  }

  /// Likewise, but counts the multiples from `begin`.
  template <class Visit>
  void for_each(int64_t step, Visit visit) const {
    for (int64_t first = begin; first < end; first += step)
      visit(Range{first, std::min(first + step, end)});
  }
};

}  // namespace attnc::runtime
