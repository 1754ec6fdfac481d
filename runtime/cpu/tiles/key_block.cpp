#include "runtime/cpu/tiles/key_block.h"

#include <algorithm>
#include <bit>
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
    for (int64_t j = 0; j < count; ++j, row += stride) to[j] = row;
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

void KeySource::prefetch(const Round& round, int64_t stripe, Lookahead& lookahead) const {
  const attnc_attention_args& args = problem->args;
  const auto add = [&](const attnc_tensor& tensor) {
    const int64_t bytes = stripe * row_bytes(tensor);
    const auto add_run = [&](const std::byte* row, int64_t count, int64_t stride) {
      // Scattered pages each miss the TLB, and these walks then overlap.
      if (args.page_table && !indices) __builtin_prefetch(row);
      lookahead.add({row, count, stride, bytes});
    };
    for (const Range keys : round) for_each_run(*this, tensor, keys, add_run);
  };
  add(args.k);
  if (problem->signature.value_dim > 0 && !problem->values_are_in_keys()) add(args.v);
  // Scales that lie apart would each cost a chunk.
  if (args.k.dtype != ATTNC_I8 || indices || args.page_table || stripe > 1 ||
      problem->signature.value_dim == 0)
    return;
  if (args.k_scales.strides[kRow] == 1) add(args.k_scales);
  if (args.v_scales.strides[kRow] == 1) add(args.v_scales);
}

int64_t KeySource::run_bytes(int64_t count, int64_t stripe) const {
  const attnc_attention_args& args = problem->args;
  if (args.page_table) count = std::min(count, args.k.shape[kRow]);
  const auto of = [&](const attnc_tensor& t) {
    const int64_t stride = t.strides[kRow] * element_size(t.dtype);
    return Lookahead::Run{nullptr, indices ? 1 : count, stride, stripe * row_bytes(t)}
        .joined()
        .bytes;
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
