#include "runtime/cpu/tiles/key_block.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

/// Calls `visit(first, count, stride)` for each run of `keys` that has one stride in bytes.
template <class Visit>
void for_each_run(const KeySource& source, const attnc_tensor& tensor, Range keys, Visit visit) {
  const attnc_attention_args& args = source.problem->args;
  const Sequence& sequence = source.sequence;
  const int64_t stride = tensor.strides[kRow] * element_size(tensor.dtype);
  if (keys.empty()) return;
  const int64_t page_size = tensor.shape[kRow];
  const int shift = std::countr_zero(static_cast<uint64_t>(page_size));
  const auto row_at = [&](int64_t key) {
    if (!args.page_table)
      return row_of(tensor, sequence.kv_batch, source.kv_head, sequence.kv_start + key);
    const int32_t page = source.problem->page(sequence, key >> shift);
    return row_of(tensor, page, source.kv_head, key & (page_size - 1));
  };
  if (source.indices) {
    source.for_each_chosen(keys, [&](int64_t key) { visit(row_at(key), 1, stride); });
  } else if (args.page_table) {
    for (int64_t page = keys.begin >> shift; page <= keys.last() >> shift; ++page) {
      const Range part = keys.piece(page, page_size);
      visit(row_at(part.begin), part.size(), stride);
    }
  } else {
    visit(row_at(keys.begin), keys.size(), stride);
  }
}

/// The memory of `count` rows of each head of a stripe, whose heads are inside its tokens or pages.
Lookahead::Run striped(const attnc_tensor& tensor, const void* row, int64_t count, int64_t stripe) {
  const int64_t size = element_size(tensor.dtype);
  const int64_t bytes = row_bytes(tensor);
  if (stripe == 1 || tensor.strides[kHead] * size == bytes)
    return {row, count, tensor.strides[kRow] * size, stripe * bytes};
  return {row, stripe, tensor.strides[kHead] * size, count * bytes};
}

}  // namespace

KeySource::KeySource(const Problem& problem, const Sequence& sequence, int64_t kv_head,
                     int64_t query)
    : problem(&problem), sequence(sequence), kv_head(kv_head) {
  if (!problem.has_indices()) return;
  indices = problem.indices(sequence, kv_head, query);
  band = problem.band(sequence, sequence.q_offset + query);
}

int64_t KeySource::locate(const attnc_tensor& tensor, Range keys, const void** rows) const {
  int64_t total = 0;
  for_each_run(*this, tensor, keys, [&](const std::byte* row, int64_t count, int64_t stride) {
    const void** const to = rows + std::exchange(total, total + count);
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

void KeySource::gather(const attnc_tensor& tensor, Range keys, float* scales) const {
  for_each_run(*this, tensor, keys, [&](const std::byte* row, int64_t count, int64_t stride) {
    float* const to = std::exchange(scales, scales + count);
    if (stride == sizeof(float)) {
      std::memcpy(to, row, count * sizeof(float));
    } else {
      for (int64_t j = 0; j < count; ++j) std::memcpy(to + j, row + (j * stride), sizeof(float));
    }
  });
}

void KeySource::prefetch(const attnc_tensor& tensor, Range keys, int64_t stripe,
                         Lookahead& lookahead) const {
  for_each_run(*this, tensor, keys, [&](const std::byte* row, int64_t count, int64_t /*stride*/) {
    // Scattered pages each miss the TLB, and these walks then overlap.
    if (problem->args.page_table && !indices) __builtin_prefetch(row);
    lookahead.add(striped(tensor, row, count, stripe));
  });
}

// Scales that lie apart would each cost a chunk.
void KeySource::prefetch_scales(Range keys, int64_t stripe, Lookahead& lookahead) const {
  const attnc_attention_args& args = problem->args;
  if (indices || args.page_table || stripe > 1 || problem->signature.value_dim == 0) return;
  for (const attnc_tensor* scales : {&args.k_scales, &args.v_scales}) {
    if (is_present(*scales) && scales->strides[kRow] == 1) prefetch(*scales, keys, 1, lookahead);
  }
}

void KeySource::prefetch(const Round& round, int64_t stripe, Lookahead& lookahead) const {
  for (const Range keys : round) prefetch(problem->args.k, keys, stripe, lookahead);
  if (problem->signature.value_dim > 0 && !problem->values_are_in_keys()) {
    for (const Range keys : round) prefetch(problem->args.v, keys, stripe, lookahead);
  }
  for (const Range keys : round) prefetch_scales(keys, stripe, lookahead);
}

// Each load waits for the one before it. One from L3 takes about 15 ns, and one from memory 100.
bool KeySource::seems_cached(Range keys) const {
  constexpr int64_t kLoads = 6;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(kLoads * 60);
  int64_t last_bit = 0;
  for (int64_t n = 0; n < kLoads; ++n) {
    const int64_t key =
        keys.begin + (((n * (keys.size() - 1)) + keys.size() / 2) / kLoads) + last_bit;
    const volatile std::byte* const row =
        row_of(n % 2 == 0 ? problem->args.k : problem->args.v, sequence.kv_batch, kv_head,
               sequence.kv_start + key);
    last_bit = std::to_integer<int64_t>(*row) & 1;
    if (n % 2 == 1 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

int64_t KeySource::run_bytes(int64_t count, int64_t stripe) const {
  const attnc_attention_args& args = problem->args;
  if (args.page_table) count = std::min(count, args.k.shape[kRow]);
  const auto of = [&](const attnc_tensor& t) {
    return striped(t, nullptr, indices ? 1 : count, stripe).joined().bytes;
  };
  const bool one = problem->signature.value_dim == 0 || problem->values_are_in_keys();
  return one ? of(args.k) : std::gcd(of(args.k), of(args.v));
}

KeyBlock::Side::Side(Arena& arena, const Selection& selection, int64_t width, bool strips,
                     bool interleaved)
    : backend_(selection.backend),
      width_(width),
      rows_(arena.take<const void*>(abi::kMaxKeyBlock)),
      scales_(arena.take<float>(abi::kMaxKeyBlock)),
      zeros_(arena.take<float>(width)),
      stored_{.rows = rows_, .scales = scales_},
      strips_(arena, backend_, Staged::kStrips,
              strips ? selection.largest(&abi::Blocking::key_block) : 0, width),
      interleaved_(arena, backend_, Staged::kInterleaved,
                   interleaved ? selection.largest(&abi::Blocking::key_block) : 0, width) {
  if (zeros_) std::fill_n(zeros_, width, 0.0f);
}

void KeyBlock::Side::locate(const KeySource& source, const attnc_tensor& tensor,
                            const attnc_tensor& row_scales, Range keys) {
  first_ = keys.begin;
  const int64_t found = source.locate(tensor, keys, rows_);
  const int64_t count = backend_.padded(found);
  std::fill(rows_ + found, rows_ + count, zeros_);
  if (tensor.dtype == ATTNC_I8) {
    source.gather(row_scales, keys, scales_);
    std::fill(scales_ + found, scales_ + count, 0.0f);
  }
  stored_ = {rows_, tensor.dtype, count, width_, scales_};
}

bool KeyBlock::Side::find_floats(const KeySource& source, const attnc_tensor& tensor, Range keys) {
  if (tensor.dtype != ATTNC_F32 || source.problem->args.page_table ||
      std::abs(tensor.strides[kRow]) > kMaxTileStride)
    return false;
  const Sequence& s = source.sequence;
  first_ = keys.begin;
  floats_ = &scalar_of(tensor, s.kv_batch, source.kv_head, s.kv_start + keys.begin);
  stride_ = tensor.strides[kRow];
  return true;
}

void KeyBlock::Side::copy_floats(Staged& into) {
  into.load(Staged::kRows, Arithmetic::f32, stored_);
  floats_ = into.words();
  stride_ = into.stride();
}

KeyBlock::KeyBlock(Arena& arena, const Selection& selection)
    : keys(arena, selection, selection.signature.dim, true, selection.backward != nullptr),
      values(arena, selection, selection.signature.value_dim, selection.backward != nullptr,
             selection.backward == nullptr),
      quarantine(arena, selection.backend, Quarantine::kKeys, abi::kMaxKeyBlock,
                 selection.backward ? keys.width_ : values.width_) {}

void KeyBlock::load(const KeySource& source, Range range, Use use, Schedule schedule,
                    Arithmetic arithmetic, bool careful) {
  const attnc_attention_args& args = source.problem->args;
  const auto sifted = [&](const StoredRows& rows) {
    return careful ? quarantine.sift(rows, range.begin) : rows;
  };
  const bool is_short = schedule == Schedule::kShort;
  if (!is_short || !keys.find_floats(source, args.k, range)) {
    keys.locate(source, args.k, args.k_scales, range);
    if (use >= kBackward) keys.interleaved_.load(arithmetic, sifted(keys.stored_));
    if (use == kQueryGradient) return;
    if (is_short) keys.copy_floats(keys.strips_);
    if (schedule == Schedule::kStaged) keys.strips_.load(arithmetic, keys.stored_);
  }
  if (values.width_ == 0) return;
  // The short schedule reads whole vectors of each value.
  if (is_short && !careful && values.width_ == values.backend_.padded(values.width_) &&
      values.find_floats(source, args.v, range))
    return;
  values.locate(source, args.v, args.v_scales, range);
  if (use == kForward) values.stored_ = sifted(values.stored_);
  if (is_short) values.copy_floats(values.interleaved_);
  if (schedule != Schedule::kStaged) return;
  (use == kForward ? values.interleaved_ : values.strips_).load(arithmetic, values.stored_);
}

}  // namespace attnc::runtime
