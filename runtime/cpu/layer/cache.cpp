#include "runtime/cpu/layer/cache.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

struct SavedCacheHeader {
  static constexpr std::array<char, 8> kMagic = {'a', 't', 't', 'n', 'c', '-', 'k', 'v'};
  static constexpr int32_t kFormat = 1;

  /// How many bytes come before the rows.
  size_t size_with_lists() const { return sizeof(*this) + ((kv_heads + batch) * sizeof(int32_t)); }

  std::array<char, 8> magic = kMagic;
  int32_t format = kFormat;
  attnc_dtype type = ATTNC_NONE;
  int64_t batch = 0, kv_heads = 0, capacity = 0, head_dim = 0;
};

/// Fills `to` from the front of `bytes`, and drops that much from them.
void take_saved(std::span<const std::byte>& bytes, std::span<std::byte> to) {
  require(to.size() <= bytes.size(), "the saved cache is cut short");
  std::copy_n(bytes.begin(), to.size(), to.begin());
  bytes = bytes.subspan(to.size());
}

SavedCacheHeader take_saved_header(std::span<const std::byte>& bytes) {
  const size_t size = bytes.size();
  SavedCacheHeader header;
  take_saved(bytes, std::as_writable_bytes(std::span(&header, 1)));
  require(header.magic == SavedCacheHeader::kMagic, "the bytes are not a saved cache");
  if (header.format != SavedCacheHeader::kFormat) {
    unsupported("the saved cache has format {}, but this attnc reads {}", header.format,
                SavedCacheHeader::kFormat);
  }
  const auto check = [](std::string_view name, int64_t value, int64_t low, int64_t high) {
    require(value >= low && value <= high, "the saved cache's {} is {}; it must be from {} to {}",
            name, value, low, high);
  };
  check("type", header.type, ATTNC_F32, ATTNC_I8);
  check("batch", header.batch, 0, kMaxExtent);
  check("count of key heads", header.kv_heads, 0, kMaxHeads);
  check("capacity", header.capacity, 0, kMaxExtent);
  check("head dimension", header.head_dim, 1, kMaxExtent);
  require(header.size_with_lists() <= size, "the saved cache is cut short");
  return header;
}

}  // namespace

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

template <class Visit>
void Cache::for_each_run(Visit visit) const {
  for (const attnc_tensor* t : {&k_, &v_, &k_scales_, &v_scales_}) {
    for (int64_t b = 0; is_present(*t) && b < batch(); ++b) {
      for (int64_t head = 0; head < kv_heads(); ++head)
        visit(std::span(row_of(*t, b, head, 0), lengths_[b] * row_bytes(*t)));
    }
  }
}

size_t Cache::saved_size() const {
  size_t size = SavedCacheHeader{.batch = batch(), .kv_heads = kv_heads()}.size_with_lists();
  for_each_run([&](std::span<const std::byte> run) { size += run.size(); });
  return size;
}

void Cache::save(std::span<std::byte> bytes) const {
  const size_t needed = saved_size();
  require(bytes.size() >= needed, "size is {}, but the cache needs {} bytes", bytes.size(), needed);
  const SavedCacheHeader header = {.type = k_.dtype,
                                   .batch = batch(),
                                   .kv_heads = kv_heads(),
                                   .capacity = capacity(),
                                   .head_dim = k_.shape[kColumn]};
  std::byte* to = bytes.data();
  const auto put = [&](std::span<const std::byte> run) { to = std::ranges::copy(run, to).out; };
  put(std::as_bytes(std::span(&header, 1)));
  put(std::as_bytes(std::span(heads_)));
  put(std::as_bytes(std::span(lengths_)));
  for_each_run(put);
}

Cache Cache::load(const Backend& backend, std::span<const std::byte> bytes) {
  const SavedCacheHeader header = take_saved_header(bytes);
  std::vector<int32_t> heads(header.kv_heads);
  take_saved(bytes, std::as_writable_bytes(std::span(heads)));
  Cache cache({backend, {ATTNC_F32, header.type, header.head_dim, header.head_dim}}, header.batch,
              heads, header.capacity);
  take_saved(bytes, std::as_writable_bytes(std::span(cache.lengths_)));
  for (const int32_t length : cache.lengths_) {
    require(length >= 0 && length <= header.capacity,
            "the saved cache has a length of {}; it must be from 0 to its capacity, {}", length,
            header.capacity);
  }
  cache.for_each_run([&](std::span<std::byte> run) { take_saved(bytes, run); });
  require(bytes.empty(), "{} bytes follow the saved cache", bytes.size());
  return cache;
}

}  // namespace attnc::runtime
