#include "runtime/cpu/cache/storage.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "runtime/base/error.h"

namespace attnc::runtime {

CacheStorage::CacheStorage(const attnc_library& library, const Sizes& sizes) : sizes_(sizes) {
  check_cache_type(sizes.type, "the cache", sizes.dim);
  check_cache_type(sizes.type, "the cache", sizes.value_dim);
  require_cache_type(library, sizes.type);
  Arena counter;
  carve(counter);
  size_ = counter.required();
  memory_ = allocate(size_);
  Arena arena(memory_.get());
  carve(arena);
}

void CacheStorage::carve(Arena& arena) {
  const Sizes& s = sizes_;
  const auto take = [&](attnc_dtype type, int64_t width) {
    attnc_tensor t = attnc_bhsd(nullptr, type, s.slots, s.heads, s.rows, width);
    t.data = arena.take<std::byte>(s.slots * s.rows, s.heads * row_bytes(t));
    return t;
  };
  const auto take_rows = [&](int64_t width) {
    return CacheRows{take(s.type, width), s.type == ATTNC_I8 ? take(ATTNC_F32, 1) : attnc_tensor{}};
  };
  keys_ = take_rows(s.dim);
  if (!s.latent) values_ = take_rows(s.value_dim);
}

void CacheStorage::attach(attnc_attention_args& args, Range heads) const {
  const CacheRows& values = sizes_.latent ? keys_ : values_;
  args.k = some_heads(keys_.rows, heads);
  args.v = some_heads(values.rows, heads);
  args.v.shape[kColumn] = sizes_.value_dim;
  args.k_scales = some_heads(keys_.scales, heads);
  args.v_scales = some_heads(values.scales, heads);
  args.kv_starts = nullptr;
}

void CacheStorage::store(const Converter& converter, const attnc_tensor& k, const attnc_tensor& v,
                         Place source, Place target, std::span<const float> centres) const {
  converter.copy({k}, source, keys_, target, centres);
  if (!sizes_.latent) converter.copy({v}, source, values_, target);
}

void CacheStorage::load(const Converter& converter, Place source, const attnc_tensor& k,
                        const attnc_tensor& v, Place target, std::span<const float> centres) const {
  converter.copy(keys_, source, {k}, target);
  for (int64_t head = 0; !centres.empty() && head < sizes_.heads; ++head) {
    float* const key = &scalar_of(k, target.batch, head, target.row);
    std::transform(key, key + sizes_.dim, &centres[head * sizes_.dim], key, std::plus());
  }
  converter.copy(values_, source, {v}, target);
}

void CacheStorage::move_to_front(int64_t slot, Range tokens, const CacheStorage& to,
                                 int64_t to_slot) const {
  const auto sources = tensors();
  const auto targets = to.tensors();
  for (size_t n = 0; n < sources.size(); ++n) {
    for (int64_t head = 0; is_present(sources[n]) && head < sizes_.heads; ++head) {
      std::memmove(row_of(targets[n], to_slot, head, 0),
                   row_of(sources[n], slot, head, tokens.begin),
                   tokens.size() * row_bytes(sources[n]));
    }
  }
}

}  // namespace attnc::runtime
