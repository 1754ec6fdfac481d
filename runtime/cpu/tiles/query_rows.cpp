#include "runtime/cpu/tiles/query_rows.h"

#include <algorithm>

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
      streams(arena.take<abi::Stream>(capacity)),
      mask_rows(arena.take<const void*>(capacity)) {}

void QueryRows::assign(const Problem& problem, const Sequence& of, Range group, Range rows) {
  sequence = of;
  head_range = group;
  count = rows.size();
  int64_t query = rows.begin / group.size();
  int64_t head = group.begin + (rows.begin % group.size());
  for (int64_t r = 0; r < count; ++r) {
    queries[r] = i32(query);
    heads[r] = i32(head);
    if (++head == group.end) {
      head = group.begin;
      ++query;
    }
  }
  describe(problem);
}

void QueryRows::assign(const Problem& problem, const Sequence& of, int32_t head,
                       const int32_t* chosen, int64_t chosen_count) {
  sequence = of;
  head_range = {head, head + 1};
  count = chosen_count;
  std::copy_n(chosen, count, queries);
  std::fill_n(heads, count, head);
  describe(problem);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it fills the tables.
void QueryRows::describe(const Problem& problem) {
  for (int64_t r = 0; r < count; ++r) {
    const int64_t position = sequence.q_offset + queries[r];
    const Range band = problem.band(sequence, position);
    head_names[r] = problem.name_of(heads[r]);
    positions[r] = i32(position);
    band_begins[r] = i32(band.begin);
    band_ends[r] = i32(band.end);
  }
  for (int64_t r = 0; problem.args.dropout != 0 && r < count; ++r) {
    streams[r] =
        dropout_stream(problem.args.dropout_seed, sequence.index, head_names[r], positions[r]);
  }
  if (const float* by_head = problem.args.alibi_slopes) {
    std::transform(heads, heads + count, slopes, [&](int32_t head) { return by_head[head]; });
  }
  if (is_present(problem.args.mask))
    locate(broadcast(problem.args.mask), sequence.index, head_names, 0, mask_rows);
}

void QueryRows::locate(const attnc_tensor& tensor, int64_t batch, const int32_t* by_head,
                       int64_t first_row, const void** pointers) const {
  const std::byte* const origin = row_of(tensor, batch, 0, first_row);
  const int64_t head_bytes = tensor.strides[kHead] * element_size(tensor.dtype);
  const int64_t row_bytes = tensor.strides[kRow] * element_size(tensor.dtype);
  for (int64_t r = 0; r < count; ++r) {
    pointers[r] = origin + (by_head[r] * head_bytes) + (queries[r] * row_bytes);
  }
}

}  // namespace attnc::runtime
