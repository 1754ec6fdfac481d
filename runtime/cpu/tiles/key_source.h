// Where a sequence's keys and values are in memory.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "runtime/base/tensor.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/tiles/lookahead.h"
#include "runtime/cpu/tiles/rounds.h"

namespace attnc::runtime {

/// The rows of one sequence, in a tensor that is shaped as k is. Every distance is in bytes.
struct KeyRows {
  KeyRows() = default;
  KeyRows(const Problem& problem, const Sequence& s, const attnc_tensor& t);

  const std::byte* at(int64_t head, int64_t key) const {
    const std::byte* const row = origin + (head * head_stride) + (key * stride);
    if (!pages) return row;
    const int64_t page = key >> page_shift;
    return row + (pages[page - first_page] * page_stride) - ((page << page_shift) * stride);
  }

  /// Calls `visit(first row, count)` for each run of `keys` that no page's end breaks.
  template <class Visit>
  void for_each_run(int64_t head, Range keys, Visit visit) const {
    for (int64_t key = keys.begin, end = 0; key < keys.end; key = end) {
      end = pages ? std::min(((key >> page_shift) + 1) << page_shift, keys.end) : keys.end;
      visit(at(head, key), end - key);
    }
  }

  /// The memory of a run's rows in each head of a stripe, whose heads are inside its tokens or
  /// its pages.
  Lookahead::Run striped(const void* first, int64_t count, int64_t stripe) const {
    if (stripe == 1 || head_stride == bytes) return {first, count, stride, stripe * bytes};
    return {first, stripe, head_stride, count * bytes};
  }

  const std::byte* origin = nullptr;
  int64_t head_stride = 0, stride = 0, page_stride = 0;
  const int32_t* pages = nullptr;
  int32_t bytes = 0, page_shift = 0, first_page = 0;
  attnc_dtype type = ATTNC_NONE;
};

/// Finds the keys and values of one sequence.
///
/// With chosen keys, it is for one query of one key head. A range is then of entries in that
/// query's list, and stands for those of its keys that are inside the query's band.
struct KeySource {
  KeySource() = default;
  KeySource(const Problem& problem, const Sequence& sequence, int64_t kv_head = 0,
            int64_t query = 0);

  KeyRows rows_of(const attnc_tensor& tensor) const { return {*problem, sequence, tensor}; }

  /// Writes a pointer for each key of `range`, and returns how many.
  int64_t locate(const KeyRows& rows, int64_t head, Range range, const void** table) const;
  /// Copies the one f32 of each row.
  void gather(const attnc_tensor& tensor, int64_t head, Range range, float* scales) const;

  /// Adds a round's keys to the lookahead, and then their values if those are wanted too.
  void prefetch(const Round& round, Range heads, bool with_values, Lookahead& lookahead) const {
    for (const Range range : round) prefetch(keys, heads, range, lookahead);
    lookahead.mark();
    if (with_values && has_own_values) {
      for (const Range range : round) prefetch(values, heads, range, lookahead);
    }
    if (has_scales()) prefetch_scales(round, heads, lookahead);
  }
  /// Whether the lookahead of a round differs from another's only by its keys' distance.
  bool is_even() const { return !keys.pages && !indices && !has_scales(); }
  bool has_scales() const { return keys.type == ATTNC_I8 || values.type == ATTNC_I8; }

  /// Guesses whether these keys and their values are in the CPU's caches, by timing a few loads.
  bool seems_cached(int64_t head, Range range) const;

  /// A size that divides the unbroken runs of memory among `count` keys and their values.
  int64_t run_bytes(int64_t count, int64_t stripe) const;

  /// Calls `visit(key)` for each chosen key.
  template <class Visit>
  void for_each_chosen(Range entries, Visit visit) const {
    for (int64_t n = entries.begin; n < entries.end; ++n) {
      if (indices[n] >= band.begin && indices[n] < band.end) visit(indices[n]);
    }
  }

  KeyRows keys, values;
  const int32_t* indices = nullptr;
  bool has_own_values = false;  ///< Whether there are values, apart from the keys.
  const Problem* problem = nullptr;
  Sequence sequence{};
  Range band;

 private:
  template <class Visit>
  void for_each_run(const KeyRows& rows, int64_t head, Range range, Visit visit) const {
    if (!indices) return rows.for_each_run(head, range, visit);
    for_each_chosen(range, [&](int64_t key) { visit(rows.at(head, key), 1); });
  }

  void prefetch(const KeyRows& rows, Range heads, Range range, Lookahead& lookahead) const {
    for_each_run(rows, heads.begin, range, [&](const std::byte* first, int64_t count) {
      // Scattered pages each miss the TLB, and these walks then overlap.
      if (rows.pages && !indices) __builtin_prefetch(first);
      lookahead.add(rows.striped(first, count, heads.size()));
    });
  }
  void prefetch_scales(const Round& round, Range heads, Lookahead& lookahead) const;
  bool prefetches_scales(const attnc_tensor& scales, int64_t stripe) const;
};

}  // namespace attnc::runtime
