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
  check("type", header.type, ATTNC_F32, ATTNC_Q4_0);
  check("batch", header.batch, 0, kMaxExtent);
  check("count of key heads", header.kv_heads, 0, kMaxHeads);
  check("capacity", header.capacity, 0, kMaxExtent);
  check("head dimension", header.head_dim, 1, kMaxExtent);
  require(header.size_with_lists() <= size, "the saved cache is cut short");
  return header;
}

CacheStorage::Sizes checked_sizes(const CacheStorage::Sizes& s) {
  require(s.slots >= 0 && s.slots <= kMaxExtent && s.rows >= 0 && s.rows <= kMaxExtent,
          "a cache of {} sequences of {} tokens was asked for; each must be from 0 to {}", s.slots,
          s.rows, kMaxExtent);
  return s;
}

}  // namespace

Cache::Cache(const Backend& backend, attnc_dtype type, int64_t batch,
             const std::vector<int32_t>& heads, int64_t capacity, int64_t dim)
    : kernels_(backend.kernels),
      heads_(heads),
      storage_(*backend.library,
               checked_sizes({type, batch, std::ssize(heads), capacity, dim, dim})),
      lengths_(batch),
      reserved_(batch) {}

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

void Cache::reserve(const NewTokens& tokens) {
  require(batch() == tokens.batch, "the cache has {} sequences, but the batch is {}", batch(),
          tokens.batch);
  for (int64_t b = 0; b < batch(); ++b) {
    const int64_t more = tokens.of(b).size();
    require(more <= capacity() - lengths_[b],
            "the cache is full: sequence {} has {} of {} tokens, and {} more do not fit; truncate "
            "it, or create a larger one",
            b, lengths_[b], capacity(), more);
    reserved_[b] = i32(lengths_[b] + more);
  }
}

void Cache::attach(attnc_attention_args& args, Range heads) {
  storage_.attach(args, heads);
  args.kv_lengths = reserved_.data();
}

template <class Visit>
void Cache::for_each_run(Visit visit) const {
  storage_.for_each_tensor([&](const attnc_tensor& t) {
    for (int64_t b = 0; b < batch(); ++b) {
      for (int64_t head = 0; head < kv_heads(); ++head)
        visit(std::span(row_of(t, b, head, 0), lengths_[b] * row_bytes(t)));
    }
  });
}

size_t Cache::saved_size() const {
  size_t size = SavedCacheHeader{.batch = batch(), .kv_heads = kv_heads()}.size_with_lists();
  for_each_run([&](std::span<const std::byte> run) { size += run.size(); });
  return size;
}

void Cache::save(std::span<std::byte> bytes) const {
  const size_t needed = saved_size();
  require(bytes.size() >= needed, "size is {}, but the cache needs {} bytes", bytes.size(), needed);
  const SavedCacheHeader header = {.type = storage_.sizes().type,
                                   .batch = batch(),
                                   .kv_heads = kv_heads(),
                                   .capacity = capacity(),
                                   .head_dim = storage_.sizes().dim};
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
  choose_head(*backend.library, {ATTNC_F32, header.type, header.head_dim, header.head_dim});
  Cache cache(backend, header.type, header.batch, heads, header.capacity, header.head_dim);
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
