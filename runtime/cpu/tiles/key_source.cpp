#include "runtime/cpu/tiles/key_source.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>
#include <utility>

namespace attnc::runtime {

KeyRows::KeyRows(const Problem& problem, const Sequence& s, const attnc_tensor& t)
    : origin(static_cast<const std::byte*>(t.data)),
      head_stride(stride_bytes(t, kHead)),
      stride(stride_bytes(t, kRow)),
      bytes(i32(row_bytes(t))),
      type(t.dtype) {
  if (!problem.args.page_table) {
    origin = row_of(t, s.kv_batch, 0, s.kv_start);
    return;
  }
  page_stride = stride_bytes(t, kBatch);
  pages = problem.pages(s);
  page_shift = std::countr_zero(static_cast<uint64_t>(t.shape[kRow]));
  first_page = i32(problem.first_page(s));
}

KeySource::KeySource(const Problem& problem, const Sequence& sequence, int64_t kv_head,
                     int64_t query)
    : keys(problem, sequence, problem.args.k), problem(&problem), sequence(sequence) {
  if (problem.signature.value_dim > 0) {
    values = rows_of(problem.args.v);
    has_own_values = !problem.values_are_in_keys();
  }
  if (!problem.has_indices()) return;
  indices = problem.indices(sequence, kv_head, query);
  band = problem.band(sequence, sequence.q_offset + query);
}

int64_t KeySource::locate(const KeyRows& rows, int64_t head, Range range,
                          const void** table) const {
  int64_t total = 0;
  const int64_t stride = rows.stride;
  for_each_run(rows, head, range, [&](const std::byte* row, int64_t count) {
    const void** const to = table + std::exchange(total, total + count);
    // Within a group, no address waits for the one before it.
    constexpr int64_t kGroup = 8;
    int64_t j = 0;
    for (; j + kGroup <= count; j += kGroup, row += kGroup * stride) {
      for (int64_t n = 0; n < kGroup; ++n) to[j + n] = row + (n * stride);
    }
    for (; j < count; ++j, row += stride) to[j] = row;
  });
  return total;
}

void KeySource::gather(const attnc_tensor& tensor, int64_t head, Range range, float* scales) const {
  const KeyRows rows = rows_of(tensor);
  for_each_run(rows, head, range, [&](const std::byte* row, int64_t count) {
    float* const to = std::exchange(scales, scales + count);
    if (rows.stride == sizeof(float)) {
      std::memcpy(to, row, count * sizeof(float));
    } else {
      for (int64_t j = 0; j < count; ++j)
        std::memcpy(to + j, row + (j * rows.stride), sizeof(float));
    }
  });
}

// Scales that lie apart would each cost a chunk.
bool KeySource::prefetches_scales(const attnc_tensor& scales, int64_t stripe) const {
  return is_present(scales) && scales.strides[kRow] == 1 && !indices && !keys.pages && stripe == 1;
}

void KeySource::prefetch_scales(const Round& round, Range heads, Lookahead& lookahead) const {
  for (const attnc_tensor* scales : {&problem->args.k_scales, &problem->args.v_scales}) {
    if (!prefetches_scales(*scales, heads.size())) continue;
    for (const Range range : round) prefetch(rows_of(*scales), heads, range, lookahead);
  }
}

// Each load waits for the one before it. One from L3 takes about 15 ns, and one from memory 100.
bool KeySource::seems_cached(int64_t head, Range range) const {
  constexpr int64_t kLoads = 6;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(kLoads * 60);
  int64_t last_bit = 0;
  for (int64_t n = 0; n < kLoads; ++n) {
    const int64_t key =
        range.begin + (((n * (range.size() - 1)) + range.size() / 2) / kLoads) + last_bit;
    const volatile std::byte* const row = (n % 2 == 0 ? keys : values).at(head, key);
    last_bit = std::to_integer<int64_t>(*row) & 1;
    if (n % 2 == 1 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

int64_t KeySource::run_bytes(int64_t count, int64_t stripe) const {
  if (keys.pages) count = std::min(count, int64_t{1} << keys.page_shift);
  if (indices) count = 1;
  const auto of = [&](const KeyRows& rows) {
    return rows.striped(nullptr, count, stripe).joined().bytes;
  };
  return has_own_values ? std::gcd(of(keys), of(values)) : of(keys);
}

}  // namespace attnc::runtime
