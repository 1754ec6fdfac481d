// A layer's cache as bytes: a header, the key heads, the lengths, and then the rows in use.
#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"
#include "runtime/cpu/cache/layer_cache.h"

namespace attnc::runtime {
namespace {

/// Fills `to` from the front of `bytes`, and drops that much from them.
template <class T>
void take_saved(std::span<const std::byte>& bytes, std::span<T> to) {
  require(to.size_bytes() <= bytes.size(), "the saved cache is cut short");
  std::copy_n(bytes.begin(), to.size_bytes(), std::as_writable_bytes(to).begin());
  bytes = bytes.subspan(to.size_bytes());
}

void check_saved(std::string_view name, int64_t value, int64_t low, int64_t high) {
  require(value >= low && value <= high, "the saved cache's {} is {}; it must be from {} to {}",
          name, value, low, high);
}

}  // namespace

/// Format 2 has this after the header, and after the lengths, how many tokens each has dropped.
/// Format 3 then says whether each has LongRoPE's long keys: 1, 0, or -1 if that is not known.
/// Format 4 then says whether each has centres, and has the centres of those that do.
struct Cache::SavedExtension {
  int64_t window = -1;
  int64_t latent_dim = 0;  ///< The value dimension of a latent cache.
};

struct Cache::SavedHeader {
  static constexpr std::array<char, 8> kMagic = {'a', 't', 't', 'n', 'c', '-', 'k', 'v'};
  static constexpr int32_t kPlain = 1;
  static constexpr int32_t kExtended = 2;
  static constexpr int32_t kLongRope = 3;
  static constexpr int32_t kCentred = 4;

  /// How many bytes come before the centres and the rows.
  size_t size_with_lists() const {
    return sizeof(*this) + (format >= kExtended ? sizeof(SavedExtension) : 0) +
           ((kv_heads + (format * batch)) * sizeof(int32_t));
  }

  void check(size_t size) const {
    require(magic == kMagic, "the bytes are not a saved cache");
    if (format < kPlain || format > kCentred)
      unsupported("the saved cache has format {}, but this attnc reads 1 to 4", format);
    check_saved("type", type, ATTNC_F32, ATTNC_Q4_0);
    check_saved("batch", batch, 0, kMaxExtent);
    check_saved("count of key heads", kv_heads, 0, kMaxHeads);
    check_saved("capacity", capacity, 0, kMaxExtent);
    check_saved("head dimension", head_dim, 1, kMaxExtent);
    require(size_with_lists() <= size, "the saved cache is cut short");
  }

  std::array<char, 8> magic = kMagic;
  int32_t format = kPlain;
  attnc_dtype type = ATTNC_NONE;
  int64_t batch = 0, kv_heads = 0, capacity = 0, head_dim = 0;
};

Cache::SavedHeader Cache::saved_header() const {
  const CacheStorage::Sizes& s = storage_.sizes();
  int32_t format = s.latent || window_ >= 0 ? SavedHeader::kExtended : SavedHeader::kPlain;
  for (int64_t b = 0; b < batch(); ++b) {
    if (has_long_keys_[b].has_value()) format = std::max(format, SavedHeader::kLongRope);
    if (has_centres(b)) format = SavedHeader::kCentred;
  }
  return {.format = format,
          .type = s.type,
          .batch = s.slots,
          .kv_heads = s.heads,
          .capacity = s.rows,
          .head_dim = s.dim};
}

template <class Visit>
void Cache::for_each_run(Visit visit) const {
  storage_.for_each_tensor([&](const attnc_tensor& t) {
    for (int64_t b = 0; b < batch(); ++b) {
      for (int64_t head = 0; head < t.shape[kHead]; ++head)
        visit(std::span(row_of(t, b, head, 0), held_[b].size() * row_bytes(t)));
    }
  });
}

size_t Cache::saved_size() const {
  size_t size = saved_header().size_with_lists();
  for (int64_t b = 0; b < batch(); ++b) size += has_centres(b) ? centres(b).size_bytes() : 0;
  for_each_run([&](std::span<const std::byte> run) { size += run.size(); });
  return size;
}

void Cache::save(std::span<std::byte> bytes) const {
  const size_t needed = saved_size();
  require(bytes.size() >= needed, "size is {}, but the cache needs {} bytes", bytes.size(), needed);
  std::byte* to = bytes.data();
  const auto put_run = [&](std::span<const std::byte> run) { to = std::ranges::copy(run, to).out; };
  const auto put = [&](const auto& value) { put_run(std::as_bytes(std::span(&value, 1))); };
  const SavedHeader header = saved_header();
  const bool extended = header.format >= SavedHeader::kExtended;
  const CacheStorage::Sizes& s = storage_.sizes();
  put(header);
  if (extended) put(SavedExtension{window_, s.latent ? s.value_dim : 0});
  put_run(std::as_bytes(std::span(heads_)));
  for (const Range held : held_) put(i32(held.size()));
  for (int64_t b = 0; extended && b < batch(); ++b) put(i32(held_[b].begin));
  for (const std::optional<bool> is_long : has_long_keys_) {
    if (header.format >= SavedHeader::kLongRope) put(is_long ? int32_t{*is_long} : -1);
  }
  for (int64_t b = 0; header.format >= SavedHeader::kCentred && b < batch(); ++b)
    put(int32_t{has_centres(b)});
  for (int64_t b = 0; b < batch(); ++b) {
    if (has_centres(b)) put_run(std::as_bytes(centres(b)));
  }
  for_each_run(put_run);
}

void Cache::load_centres(std::span<const std::byte>& bytes) {
  std::vector<int32_t> is_centred(batch());
  take_saved(bytes, std::span(is_centred));
  for (int64_t b = 0; b < batch(); ++b) {
    const bool may_be = storage_.centre_size() > 0 && held_[b].end > 0;
    check_saved("mark of centred keys", is_centred[b], 0, may_be ? 1 : 0);
    centres_[b].resize(is_centred[b] * storage_.centre_size());
    take_saved(bytes, std::span(centres_[b]));
    require(std::ranges::all_of(centres_[b], [](float x) { return std::isfinite(x); }),
            "the saved cache has a centre that is not finite");
  }
}

Cache Cache::load(const Backend& backend, std::span<const std::byte> bytes) {
  const size_t size = bytes.size();
  SavedHeader header;
  take_saved(bytes, std::span(&header, 1));
  header.check(size);
  const bool extended = header.format >= SavedHeader::kExtended;
  SavedExtension extension;
  if (extended) take_saved(bytes, std::span(&extension, 1));
  check_saved("window", extension.window, -1, header.capacity - 1);
  check_saved("value dimension", extension.latent_dim, 0, header.head_dim);

  std::vector<int32_t> heads(header.kv_heads);
  std::vector<int32_t> lengths(header.batch);
  std::vector<int32_t> dropped(header.batch);
  std::vector<int32_t> is_long(header.batch, -1);
  take_saved(bytes, std::span(heads));
  take_saved(bytes, std::span(lengths));
  if (extended) take_saved(bytes, std::span(dropped));
  if (header.format >= SavedHeader::kLongRope) take_saved(bytes, std::span(is_long));

  const bool latent = extension.latent_dim > 0;
  const int64_t value_dim = latent ? extension.latent_dim : header.head_dim;
  choose_head(*backend.library, {ATTNC_F32, header.type, header.head_dim, value_dim});
  Cache cache(backend,
              {header.type, header.batch, header.kv_heads, header.capacity, header.head_dim,
               value_dim, latent},
              heads, extension.window);
  for (int64_t b = 0; b < header.batch; ++b) {
    require(lengths[b] >= 0 && lengths[b] <= header.capacity,
            "the saved cache has a length of {}; it must be from 0 to its capacity, {}", lengths[b],
            header.capacity);
    const bool may_have_slid = cache.window_ >= 0 && lengths[b] >= cache.window_;
    check_saved("count of dropped tokens", dropped[b], 0,
                may_have_slid ? kMaxExtent - lengths[b] : 0);
    cache.held_[b] = {dropped[b], dropped[b] + lengths[b]};
    check_saved("kind of keys", is_long[b], -1, 1);
    if (is_long[b] >= 0) cache.has_long_keys_[b] = is_long[b] == 1;
  }
  if (header.format >= SavedHeader::kCentred) cache.load_centres(bytes);
  cache.for_each_run([&](std::span<std::byte> run) { take_saved(bytes, run); });
  require(bytes.empty(), "{} bytes follow the saved cache", bytes.size());
  return cache;
}

}  // namespace attnc::runtime
