#include "runtime/cpu/tiles/query_rows.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

/// SplitMix64's step and finaliser, once for each coordinate (docs/training.md).
abi::Stream dropout_stream(uint64_t seed, int64_t sequence, int64_t head, int64_t position) {
  for (const int64_t coordinate : {int64_t{0}, sequence, head, position}) {
    seed += 0x9E3779B97F4A7C15 * (static_cast<uint64_t>(coordinate) + 1);
    seed = (seed ^ (seed >> 30)) * 0xBF58476D1CE4E5B9;
    seed = (seed ^ (seed >> 27)) * 0x94D049BB133111EB;
    seed ^= seed >> 31;
  }
  return {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
}

}  // namespace

QueryRows::QueryRows(Arena& arena, int64_t capacity)
    : queries(arena.take<int32_t>(capacity)),
      heads(arena.take<int32_t>(capacity)),
      head_names(arena.take<int32_t>(capacity)),
      positions(arena.take<int32_t>(capacity)),
      band_begins(arena.take<int32_t>(capacity)),
      band_ends(arena.take<int32_t>(capacity)),
      slopes(arena.take<float>(capacity)),
      mask_slopes(arena.take<float>(capacity)),
      streams(arena.take<abi::Stream>(round_up(capacity, 16))),
      mask_rows(arena.take<const void*>(capacity)) {}

void QueryRows::assign(const Problem& problem, const Sequence& of, Range group, Range rows) {
  sequence = of;
  head_range = group;
  count = rows.size();
  are_consecutive_ = group.size() == 1;
  if (are_consecutive_) {
    std::iota(queries, queries + count, i32(rows.begin));
    std::fill_n(heads, count, i32(group.begin));
  } else {
    const int64_t size = std::min(group.size(), problem.extents.group());
    const int64_t each = count * size / group.size();
    int64_t r = 0;
    group.for_each(size, [&](Range some) {
      int64_t query = rows.begin / size;
      int64_t head = some.begin + (rows.begin % size);
      for (const int64_t end = r + each; r < end; ++r) {
        queries[r] = i32(query);
        heads[r] = i32(head);
        if (++head == some.end) {
          head = some.begin;
          ++query;
        }
      }
    });
  }
  describe(problem);
}

void QueryRows::assign(const Problem& problem, const Sequence& of, int32_t head,
                       const int32_t* chosen, int64_t chosen_count) {
  sequence = of;
  head_range = {head, head + 1};
  count = chosen_count;
  are_consecutive_ = false;
  std::copy_n(chosen, count, queries);
  std::fill_n(heads, count, head);
  describe(problem);
}

void QueryRows::next_group(const Problem& problem) {
  const int32_t group = i32(head_range.size());
  head_range = {head_range.end, head_range.end + group};
  key_heads = {key_heads.end, key_heads.end + 1};
  for (int32_t& head : std::span(heads, count)) head += group;
  describe_heads(problem);
}

void QueryRows::describe(const Problem& problem) {
  key_heads = problem.extents.key_heads_of(head_range);
  each_ = count / key_heads.size();
  if (count == 0) return;
  const auto tabulate = [&](int32_t* table, const int32_t* by, auto entry) {
    // No table decreases, so one whose ends agree is constant. Most are, and short items feel that.
    const int32_t first = i32(entry(by[0]));
    if (first == entry(by[count - 1])) {
      std::fill_n(table, count, first);
    } else {
      std::transform(by, by + count, table, [&](int32_t of) { return i32(entry(of)); });
    }
  };
  tabulate(positions, queries, [offset = i32(sequence.q_offset)](int32_t q) { return offset + q; });
  tabulate(band_begins, positions, [&](int32_t p) { return problem.band(sequence, p).begin; });
  tabulate(band_ends, positions, [&](int32_t p) { return problem.band(sequence, p).end; });
  describe_heads(problem);
}

void QueryRows::describe_heads(const Problem& problem) {
  if (head_range.size() == 1) {
    std::fill_n(head_names, count, problem.name_of(head_range.begin));
  } else {
    std::transform(heads, heads + count, head_names, [&](int32_t h) { return problem.name_of(h); });
  }
  for (int64_t r = 0; problem.args.dropout != 0 && r < count; ++r) {
    streams[r] =
        dropout_stream(problem.args.dropout_seed, sequence.index, head_names[r], positions[r]);
  }
  if (const float* by_head = problem.args.alibi_slopes) {
    std::transform(heads, heads + count, slopes, [&](int32_t head) { return by_head[head]; });
  }
  if (problem.distance_bias) std::fill_n(mask_slopes, count, 1.0f);
  if (!is_present(problem.args.mask)) return;
  locate(broadcast(problem.args.mask), sequence.index, head_names, 0, mask_rows);
  const float* const by_head = problem.args.mask_slopes;
  for (int64_t r = 0; r < count; ++r) mask_slopes[r] = by_head ? by_head[heads[r]] : 1;
}

void QueryRows::locate(const attnc_tensor& tensor, int64_t batch, const int32_t* by_head,
                       int64_t first_row, const void** pointers) const {
  const std::byte* const origin = row_of(tensor, batch, 0, first_row);
  const int64_t head_bytes = tensor.strides[kHead] * element_size(tensor.dtype);
  const int64_t row_bytes = tensor.strides[kRow] * element_size(tensor.dtype);
  if (count > 0 && are_consecutive_) {
    const std::byte* row = origin + (by_head[0] * head_bytes) + (queries[0] * row_bytes);
    for (const void*& pointer : std::span(pointers, count))
      pointer = std::exchange(row, row + row_bytes);
    return;
  }
  for (int64_t r = 0; r < count; ++r) {
    pointers[r] = origin + (by_head[r] * head_bytes) + (queries[r] * row_bytes);
  }
}

}  // namespace attnc::runtime
