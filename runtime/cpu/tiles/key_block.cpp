#include "runtime/cpu/tiles/key_block.h"

#include <algorithm>
#include <bit>
#include <cstring>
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
  if (!args.page_table) {
    visit(row_of(tensor, sequence.kv_batch, source.kv_head, sequence.kv_start + keys.begin),
          keys.size(), stride);
    return;
  }
  const int64_t page_size = tensor.shape[kRow];
  const int shift = std::countr_zero(static_cast<uint64_t>(page_size));
  const int32_t* const pages = args.page_table + (sequence.index * args.pages_per_sequence);
  for (int64_t page = keys.begin >> shift; page <= keys.last() >> shift; ++page) {
    const Range part = keys.piece(page, page_size);
    visit(row_of(tensor, pages[page], source.kv_head, part.begin & (page_size - 1)), part.size(),
          stride);
  }
}

}  // namespace

void KeySource::locate(const attnc_tensor& tensor, Range keys, const void** rows) const {
  for_each_run(*this, tensor, keys, [&](const std::byte* row, int64_t count, int64_t stride) {
    const void** const to = std::exchange(rows, rows + count);
    for (int64_t j = 0; j < count; ++j, row += stride) to[j] = row;
  });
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

void KeySource::prefetch(Range keys, Lookahead& lookahead) const {
  const auto add = [&](size_t stream, const attnc_tensor& tensor) {
    for_each_run(*this, tensor, keys, [&](const std::byte* row, int64_t count, int64_t stride) {
      __builtin_prefetch(row);  // Scattered pages each miss the TLB, and these walks then overlap.
      lookahead.add(stream, {row, count, stride, row_bytes(tensor)});
    });
  };
  add(0, problem->args.k);
  if (problem->signature.value_dim > 0) add(1, problem->args.v);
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

StoredRows KeyBlock::Side::locate(const KeySource& source, const attnc_tensor& tensor,
                                  const attnc_tensor& row_scales, Range keys) {
  const int64_t count = backend_.padded(keys.size());
  first_ = keys.begin;
  source.locate(tensor, keys, rows_);
  std::fill(rows_ + keys.size(), rows_ + count, zeros_);
  if (tensor.dtype == ATTNC_I8) {
    source.gather(row_scales, keys, scales_);
    std::fill(scales_ + keys.size(), scales_ + count, 0.0f);
  }
  return {rows_, tensor.dtype, count, width_, scales_};
}

KeyBlock::KeyBlock(Arena& arena, const Selection& selection)
    : keys(arena, selection, selection.signature.dim, true, selection.backward != nullptr),
      values(arena, selection, selection.signature.value_dim, selection.backward != nullptr,
             selection.backward == nullptr) {}

void KeyBlock::load(const KeySource& source, Range range, Use use, Arithmetic arithmetic) {
  const attnc_attention_args& args = source.problem->args;
  const StoredRows key_rows = keys.locate(source, args.k, args.k_scales, range);
  if (use >= kBackward) keys.interleaved_.load(arithmetic, key_rows);
  if (use == kQueryGradient) return;
  if (use != kInPlace) keys.strips_.load(arithmetic, key_rows);
  if (values.width_ == 0) return;
  const StoredRows value_rows = values.locate(source, args.v, args.v_scales, range);
  if (use == kInPlace) return;
  (use == kForward ? values.interleaved_ : values.strips_).load(arithmetic, value_rows);
}

}  // namespace attnc::runtime
