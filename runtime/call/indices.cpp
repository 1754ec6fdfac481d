#include "runtime/call/indices.h"

#include <algorithm>
#include <bit>
#include <span>

#include "runtime/base/error.h"

namespace attnc::runtime {
namespace {

constexpr int32_t kNoKey = -1;

/// A table that is at most a quarter full seldom needs a second probe.
int64_t table_size(int64_t indices) {
  return indices == 0 ? 0 : static_cast<int64_t>(std::bit_ceil<uint64_t>(4 * indices));
}

}  // namespace

IndexChecker::IndexChecker(Arena& arena, int64_t most_indices)
    : table_(arena.take<int32_t>(table_size(most_indices))) {}

void IndexChecker::check(const Problem& problem) const {
  if (problem.args.index_count == 0 || is_empty(problem.args.q)) return;
  for (int64_t b = 0; b < problem.extents.sequences; ++b) {
    const Sequence s = problem.sequence(b);
    for (int64_t list = 0; list < problem.args.index_heads * s.q_length; ++list)
      check_list(problem, s, list / s.q_length, list % s.q_length);
  }
}

void IndexChecker::check_list(const Problem& problem, const Sequence& s, int64_t head,
                              int64_t query) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const uint64_t size = table_size(problem.args.index_count);
  const int shift = std::countl_zero(size - 1);
  // A page table is as wide as its longest sequence needs, which must not matter to the others.
  const int64_t capacity = problem.args.page_table ? kMaxExtent : problem.capacity(s);
  std::fill_n(table_, size, kNoKey);
  for (const int32_t key : std::span(problem.indices(s, head, query), problem.args.index_count)) {
    if (key == kNoKey) continue;
    require(key >= 0 && key < capacity,
            "indices has {} for query {} of sequence {}, which has room for {} keys; -1 is no key",
            key, query, s.index, capacity);
    uint64_t slot = (key * kGoldenRatio) >> shift;
    for (; table_[slot] != kNoKey; slot = (slot + 1) & (size - 1)) {
      require(table_[slot] != key, "indices has a repeated key, {}, for query {} of sequence {}",
              key, query, s.index);
    }
    table_[slot] = key;
  }
}

}  // namespace attnc::runtime
