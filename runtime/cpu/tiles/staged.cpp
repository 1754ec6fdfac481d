#include "runtime/cpu/tiles/staged.h"

#include <bit>

#include "runtime/base/tensor.h"

namespace attnc::runtime {

Staged::Staged(Arena& arena, const Backend& backend, Layout layout, int64_t capacity, int64_t width)
    : backend_(backend),
      layout_(layout),
      width_(width),
      words_(arena.take<float>(backend.padded(capacity), abi::odd_lines(width))),
      scales_(arena.take<float>(backend.padded(capacity))),
      offsets_(arena.take<int32_t>(backend.padded(capacity))),
      inverses_(arena.take<float>(kRowsAtATime)),
      spare_(arena.take<float>(layout == kInterleaved || capacity == 0 ? 0 : kRowsAtATime,
                               backend.padded(width))),
      untransposed_(
          arena.take<float>(layout == kStrips ? kRowsAtATime : 0, abi::odd_lines(width))) {}

void Staged::load(Layout layout, Arithmetic arithmetic, const StoredRows& stored, float factor) {
  const bool across = layout == kInterleaved;
  const int64_t words = backend_.padded(width_) / (across ? 1 : per_word(arithmetic));
  stride_ = layout == kStrips ? backend_.padded(words) : abi::odd_lines(words);
  shift_ = across ? std::countr_zero<unsigned>(per_word(arithmetic)) : 0;
  arithmetic == Arithmetic::f32 ? widen(layout == kStrips, stored, factor)
                                : quantise(arithmetic, stored, factor);
}

void Staged::widen(bool strips, const StoredRows& stored, float factor) {
  const abi::TargetKernels& kernels = *backend_.kernels;
  call((strips ? kernels.pack : kernels.widen)[kernel_type(stored.type)],
       {.rows = stored.rows,
        .scales = stored.scales,
        .tile = words_,
        .factor = factor,
        .stride = i32(stride_),
        .count = i32(strips ? backend_.vectors_in(stored.count) : stored.count),
        .width = i32(stored.width)});
}

void Staged::quantise(Arithmetic arithmetic, const StoredRows& stored, float factor) {
  const abi::Quantisers& kernels = backend_.kernels->quantisers[arithmetic];
  const bool strips = layout_ == kStrips;
  const int32_t depth = i32(backend_.padded(width_) / per_word(arithmetic));
  Range{0, stored.count}.for_pieces(kRowsAtATime, [&](Range some) {
    float* const words = words_ + ((some.begin * stride_) >> shift_);
    const int32_t vectors = i32(ceil_div(some.size(), backend_.kernels->lanes));
    call(
        (layout_ == kInterleaved ? kernels.interleave : kernels.quantise)[kernel_type(stored.type)],
        {.rows = stored.rows + some.begin,
         .row_scales = stored.scales ? stored.scales + some.begin : nullptr,
         .words = strips ? untransposed_ : words,
         .scales = scales_ + some.begin,
         .inverses = inverses_,
         .spare = spare_,
         .factor = factor,
         .stride = strips ? abi::odd_lines(depth) : i32(stride_),
         .count = vectors,
         .width = i32(stored.width),
         .is_query = layout_ == kRows ? 1 : 0});
    if (strips)
      call(kernels.transpose, {untransposed_, words, offsets_ + some.begin, vectors, depth});
  });
}

}  // namespace attnc::runtime
