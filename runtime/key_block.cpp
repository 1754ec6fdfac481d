#include "runtime/key_block.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "runtime/tensor.h"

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

void KeySource::announce(Range keys, Lookahead& lookahead) const {
  const auto add = [&](size_t stream, const attnc_tensor& tensor) {
    for_each_run(*this, tensor, keys, [&](const std::byte* row, int64_t count, int64_t stride) {
      __builtin_prefetch(row);  // Scattered pages each miss the TLB, and these walks then overlap.
      lookahead.add(stream, {row, count, stride, row_bytes(tensor)});
    });
  };
  add(0, problem->args.k);
  add(1, problem->args.v);
}

KeyBlock::Side::Side(Arena& arena, const Selection& selection, int64_t width, int64_t stride)
    : width(width),
      stride(stride),
      rows(arena.take<const void*>(selection.largest(&abi::Blocking::key_block))),
      scales(arena.take<float>(selection.largest(&abi::Blocking::key_block))),
      staged(arena.take<float>(selection.largest(&abi::Blocking::key_block), stride)),
      zeros(arena.take<float>(width)) {
  if (zeros) std::fill_n(zeros, width, 0.0f);
}

void KeyBlock::Side::find(const KeySource& source, const attnc_tensor& tensor,
                          const attnc_tensor& row_scales, Range keys, int64_t padded_count) const {
  source.locate(tensor, keys, rows);
  std::fill(rows + keys.size(), rows + padded_count, zeros);
  if (tensor.dtype != ATTNC_I8) return;
  source.gather(row_scales, keys, scales);
  std::fill(scales + keys.size(), scales + padded_count, 0.0f);
}

KeyBlock::KeyBlock(Arena& arena, const Selection& selection)
    : backend_(selection.backend),
      keys_(arena, selection, selection.signature.dim, backend_.padded(selection.signature.dim)),
      values_(arena, selection, selection.signature.value_dim,
              abi::odd_lines(selection.signature.value_dim)) {}

void KeyBlock::load(const KeySource& source, Range keys, bool in_place) {
  const attnc_attention_args& args = source.problem->args;
  const abi::TargetKernels& kernels = *backend_.kernels;
  const int64_t padded_count = backend_.padded(keys.size());
  first_ = keys.begin;
  keys_.find(source, args.k, args.k_scales, keys, padded_count);
  if (values_.width > 0) values_.find(source, args.v, args.v_scales, keys, padded_count);
  if (in_place) return;
  call(kernels.pack[kernel_type(args.k.dtype)], keys_.staging(padded_count / kernels.lanes));
  call(kernels.widen[kernel_type(args.k.dtype)], values_.staging(padded_count));
}

}  // namespace attnc::runtime
