#include "runtime/cpu/layer/cache.h"

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {

Cache::Cache(const Selection& selection, int64_t batch, const std::vector<int32_t>& heads,
             int64_t capacity)
    : selection_(selection),
      heads_(heads),
      k_(attnc_bhsd(nullptr, selection.signature.cache_type, batch, std::ssize(heads), capacity,
                    selection.signature.dim)),
      v_(k_) {
  require(batch >= 0 && batch <= kMaxExtent && capacity >= 0 && capacity <= kMaxExtent,
          "a cache of {} sequences of {} tokens was asked for; each must be from 0 to {}", batch,
          capacity, kMaxExtent);
  if (k_.dtype == ATTNC_I8)
    k_scales_ = v_scales_ = attnc_bhsd(nullptr, ATTNC_F32, batch, std::ssize(heads), capacity, 1);
  Arena counter;
  carve(counter);
  storage_ = allocate(counter.required());
  Arena arena(storage_.get());
  carve(arena);
  lengths_.resize(batch);
  reserved_.resize(batch);
}

void Cache::carve(Arena& arena) {
  for (attnc_tensor* t : {&k_, &v_, &k_scales_, &v_scales_}) {
    if (is_present(*t)) {
      t->data = arena.take<std::byte>(batch() * capacity(),
                                      kv_heads() * t->shape[kColumn] * element_size(t->dtype));
    }
  }
}

int32_t Cache::length(int64_t sequence) const {
  require(sequence >= 0 && sequence < batch(), "sequence {} was asked for, but the cache has {}",
          sequence, batch());
  return lengths_[sequence];
}

void Cache::truncate(int64_t sequence, int64_t to) {
  require(to >= 0 && to <= length(sequence), "sequence {} has {} tokens, so it cannot be cut to {}",
          sequence, length(sequence), to);
  lengths_[sequence] = i32(to);
}

void Cache::reserve(int64_t sequence, int64_t tokens) {
  require(tokens <= capacity() - length(sequence),
          "the cache is full: sequence {} has {} of {} tokens, and {} more do not fit; truncate "
          "it, or create a larger one",
          sequence, length(sequence), capacity(), tokens);
  reserved_[sequence] = i32(length(sequence) + tokens);
}

void Cache::attach(attnc_attention_args& args, Range heads) const {
  const auto part = [&](attnc_tensor t) {
    if (!is_present(t)) return t;
    t.data = row_of(t, 0, heads.begin, 0);
    t.shape[kHead] = heads.size();
    return t;
  };
  args.k = part(k_);
  args.v = part(v_);
  args.k_scales = part(k_scales_);
  args.v_scales = part(v_scales_);
  args.kv_starts = nullptr;
  args.kv_lengths = reserved_.data();
}

Cache::Scratch::Scratch(Arena& arena, const Backend& backend, int64_t kv_heads, int64_t dim)
    : rows(arena.take<const void*>(2 * kv_heads)),
      tile(arena.take<float>(2 * kv_heads, backend.padded(dim))),
      divisors(arena.take<float>(2 * kv_heads)) {}

void Cache::store(const Scratch& scratch, const float* keys, int64_t sequence,
                  int64_t position) const {
  const abi::TargetKernels& kernels = *selection_.backend.kernels;
  const int32_t dim = i32(selection_.signature.dim);
  const int32_t stride = i32(selection_.backend.padded(dim));
  const int32_t count = i32(2 * kv_heads());
  for (int64_t r = 0; r < count; ++r) scratch.rows[r] = keys + (r * dim);
  call(kernels.widen[abi::kF32], {.rows = scratch.rows,
                                  .tile = scratch.tile,
                                  .factor = 1,
                                  .stride = stride,
                                  .count = count,
                                  .width = dim});
  for (int64_t r = 0; r < count; ++r) {
    scratch.rows[r] = row_of(r < kv_heads() ? k_ : v_, sequence, r % kv_heads(), position);
    scratch.divisors[r] = 1;
  }
  call(kernels.narrow[kernel_type(k_.dtype)],
       {scratch.tile, scratch.divisors, scratch.rows, stride, count, dim});
  for (int64_t r = 0; k_.dtype == ATTNC_I8 && r < count; ++r) {
    scalar_of(r < kv_heads() ? k_scales_ : v_scales_, sequence, r % kv_heads(), position) =
        scratch.divisors[r];
  }
}

}  // namespace attnc::runtime
