#include "runtime/key_block.h"

#include <algorithm>
#include <bit>

#include "runtime/tensor.h"

namespace attnc::runtime {

KeyBlock::KeyBlock(Arena& arena, const Selection& selection, const Problem* problem)
    : selection_(selection),
      problem_(problem),
      padded_dim_(selection.backend.padded(selection.signature.dim)),
      padded_value_dim_(selection.backend.padded(selection.signature.value_dim)) {
  const int64_t keys = selection.largest(&abi::Blocking::key_block);
  const int64_t staged = selection.head->prefill.blocking.key_block;
  rows_ = arena.take<const void*>((2 * keys) + selection.largest(&abi::Blocking::lookahead));
  key_scales_ = arena.take<float>(keys);
  value_scales_ = arena.take<float>(keys);
  staged_keys_ = arena.take<float>(staged, padded_dim_);
  staged_values_ = arena.take<float>(staged, padded_value_dim_);
}

void KeyBlock::select(const Sequence& sequence, int64_t kv_head, const abi::Products& products) {
  sequence_ = sequence;
  kv_head_ = kv_head;
  in_place_ = selection_.is_decode(products);
  lookahead_ = products.blocking.lookahead;
}

void KeyBlock::move_to(Range keys) {
  keys_ = keys;
  loaded_ = false;
}

// Writes `count` pointers. The last key is repeated as padding, so nothing beyond it is read.
void KeyBlock::locate(const attnc_tensor& tensor, Range keys, int64_t count,
                      const void** rows) const {
  const attnc_attention_args& args = problem_->args;
  const int64_t stride = tensor.strides[kRow] * element_size(tensor.dtype);
  const void** next = rows;
  const auto run_from = [&](const std::byte* first, int64_t length) {
    for (int64_t j = 0; j < length; ++j) *next++ = first + (j * stride);
  };
  if (args.page_table) {
    const int64_t page_size = tensor.shape[kRow];
    const int shift = std::countr_zero(static_cast<uint64_t>(page_size));
    const int32_t* const pages = args.page_table + (sequence_.index * args.pages_per_sequence);
    for (int64_t page = keys.begin >> shift; page <= keys.last() >> shift; ++page) {
      const Range part = keys.piece(page, page_size);
      run_from(row_of(tensor, pages[page], kv_head_, part.begin & (page_size - 1)), part.size());
    }
  } else {
    run_from(row_of(tensor, sequence_.kv_batch, kv_head_, sequence_.kv_start + keys.begin),
             keys.size());
  }
  std::fill(next, rows + count, next[-1]);
}

// Borrows the row table, so it comes before that is filled.
void KeyBlock::gather_scales(const attnc_tensor& tensor, int64_t count, float* scales) const {
  locate(tensor, keys_, count, rows_);
  for (int64_t j = 0; j < count; ++j) scales[j] = *static_cast<const float*>(rows_[j]);
}

void KeyBlock::load() {
  const attnc_attention_args& args = problem_->args;
  const abi::TargetKernels& kernels = *selection_.backend.kernels;
  const Signature& signature = selection_.signature;
  const abi::Type type = kernel_type(signature.cache_type);
  const bool has_values = signature.value_dim > 0;
  const int64_t count = selection_.backend.padded(keys_.size());
  loaded_ = true;
  value_rows_ = rows_ + count;

  if (type == abi::kI8) {
    gather_scales(args.k_scales, count, key_scales_);
    if (has_values) gather_scales(args.v_scales, count, value_scales_);
  }
  locate(args.k, keys_, count, rows_);
  locate(has_values ? args.v : args.k, keys_, count, value_rows_);
  if (in_place_) {
    const int64_t next = std::min(keys_.end, sequence_.kv_length - 1);
    const Range ahead = {next, std::min(next + lookahead_, sequence_.kv_length)};
    if (!ahead.empty()) locate(args.k, ahead, lookahead_, value_rows_ + count);
    return;
  }
  call(kernels.pack[type], {.rows = rows_,
                            .scales = key_scales_,
                            .tile = staged_keys_,
                            .stride = i32(padded_dim_),
                            .count = i32(count / kernels.lanes),
                            .width = i32(signature.dim)});
  call(kernels.widen[type], {.rows = value_rows_,
                             .scales = value_scales_,
                             .tile = staged_values_,
                             .factor = 1,
                             .stride = i32(padded_value_dim_),
                             .count = i32(keys_.size()),
                             .width = i32(signature.value_dim)});
}

abi::Operand KeyBlock::operand(const float* staged, int64_t staged_width, const void* const* rows,
                               const float* scales, int64_t first) const {
  const int64_t skip = first - keys_.begin;
  if (in_place_) return {nullptr, rows + skip, rows + skip + lookahead_, scales + skip};
  return {staged + (skip * staged_width)};
}

abi::Operand KeyBlock::keys(int64_t first) {
  if (!loaded_) load();
  return operand(staged_keys_, padded_dim_, rows_, key_scales_, first);
}

abi::Operand KeyBlock::values(int64_t first) {
  if (!loaded_) load();
  return operand(staged_values_, padded_value_dim_, value_rows_, value_scales_, first);
}

}  // namespace attnc::runtime
