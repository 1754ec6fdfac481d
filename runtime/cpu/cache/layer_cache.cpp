#include "runtime/cpu/cache/layer_cache.h"

#include <algorithm>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"
#include "runtime/call/layer/cache_checks.h"

namespace attnc::runtime {
namespace {

CacheStorage::Sizes checked_sizes(const CacheStorage::Sizes& s) {
  check_cache_size(s.slots, s.rows);
  return s;
}

}  // namespace

Cache::Cache(const Backend& backend, const CacheStorage::Sizes& sizes, std::vector<int32_t> heads,
             int64_t window)
    : backend_(backend),
      heads_(std::move(heads)),
      window_(window < sizes.rows ? window : -1),
      storage_(*backend.library, checked_sizes(sizes)),
      held_(batch()),
      has_long_keys_(batch()),
      centres_(batch()),
      kept_(batch()),
      reserved_(batch()) {
  for (std::vector<float>& centres : centres_) centres.reserve(storage_.centre_size());
}

int32_t Cache::length(int64_t sequence) const {
  check_sequence_index(sequence, batch());
  return i32(held_[sequence].end);
}

void Cache::truncate(int64_t sequence, int64_t to) {
  check_sequence_index(sequence, batch());
  check_truncation(sequence, held_[sequence], window_, to);
  held_[sequence] = {to == 0 ? 0 : held_[sequence].begin, to};
}

// One head is moved at a time, through scratch, since a source may itself be overwritten.
void Cache::reorder(std::span<const int32_t> sources) {
  check_sources(sources, batch());
  std::vector<int64_t> moved;
  std::vector<Range> held = held_;
  std::vector<std::optional<bool>> has_long_keys = has_long_keys_;
  const std::vector<std::vector<float>> centres = centres_;
  int64_t tokens = 0;
  for (int64_t b = 0; b < batch(); ++b) {
    if (sources[b] == b) continue;
    moved.push_back(b);
    held[b] = held_[sources[b]];
    has_long_keys[b] = has_long_keys_[sources[b]];
    tokens += held[b].size();
  }
  int64_t widest = 0;
  storage_.for_each_tensor([&](const attnc_tensor& t) { widest = std::max(widest, row_bytes(t)); });
  const Buffer scratch = allocate(tokens * widest);
  storage_.for_each_tensor([&](const attnc_tensor& t) {
    for (int64_t head = 0; head < t.shape[kHead]; ++head) {
      std::byte* at = scratch.get();
      for (const int64_t b : moved)
        at = std::copy_n(row_of(t, sources[b], head, 0), held[b].size() * row_bytes(t), at);
      at = scratch.get();
      for (const int64_t b : moved)
        at = std::ranges::copy_n(at, held[b].size() * row_bytes(t), row_of(t, b, head, 0)).in;
    }
  });
  for (const int64_t b : moved) centres_[b] = centres[sources[b]];
  held_ = std::move(held);
  has_long_keys_ = std::move(has_long_keys);
}

Cache Cache::select(std::span<const int32_t> sources, int64_t new_capacity) const {
  CacheStorage::Sizes sizes = storage_.sizes();
  sizes.slots = std::ssize(sources);
  sizes.rows = new_capacity;
  Cache copy(backend_, sizes, heads_, window_);
  require(copy.window_ == window_, "the capacity is {}, but it must be above the window's {}",
          new_capacity, window_);
  for (int64_t b = 0; b < copy.batch(); ++b) {
    check_sequence_index(sources[b], batch());
    const Range held = copy.held_[b] = held_[sources[b]];
    require(held.size() <= new_capacity, "the capacity is {}, but sequence {} holds {} tokens",
            new_capacity, sources[b], held.size());
    copy.has_long_keys_[b] = has_long_keys_[sources[b]];
    copy.centres_[b] = centres_[sources[b]];
    storage_.move_to_front(sources[b], {0, held.size()}, copy.storage_, b);
  }
  return copy;
}

void Cache::read(const attnc_tensor& k, const attnc_tensor& v) const {
  const CacheStorage::Sizes& s = storage_.sizes();
  if (s.latent) unsupported("a latent cache holds no keys and values of the heads");
  const int64_t rows = k.shape[kRow];
  check_output(k, "k", ATTNC_F32, {s.slots, s.heads, rows, s.dim});
  check_output(v, "v", ATTNC_F32, {s.slots, s.heads, rows, s.value_dim});
  check_data(k, "k");
  check_data(v, "v");
  const Buffer scratch = allocate(size_of<Converter>(backend_, s.dim));
  Arena arena(scratch.get());
  const Converter converter(arena, backend_, s.dim);
  for (int64_t b = 0; b < batch(); ++b) {
    const int64_t missing = rows - held_[b].size();
    for (int64_t head = 0; missing > 0 && head < s.heads; ++head) {
      zero_rows(k, b, head, {0, missing});
      zero_rows(v, b, head, {0, missing});
    }
    for (int64_t row = std::max<int64_t>(missing, 0); row < rows; ++row)
      storage_.load(converter, {b, row - missing}, k, v, {b, row}, centres(b));
  }
}

void Cache::reserve(const NewTokens& tokens) {
  require(batch() == tokens.batch, "the cache has {} sequences, but the batch is {}", batch(),
          tokens.batch);
  overflow_.reset();
  CacheStorage::Sizes needed = storage_.sizes();
  for (int64_t b = 0; b < batch(); ++b) {
    const int64_t more = tokens.of(b).size();
    Range& kept = kept_[b] = tokens.replace ? Range{} : held_[b];
    if (tokens.are_held) {
      const int64_t needs = more + (kept.begin > 0 ? window_ : 0);
      require(needs <= kept.size(),
              "sequence {} of the borrowed cache holds {} tokens, but the call needs {}; run the "
              "layer that fills it first, with room for the tokens and their window",
              b, kept.size(), needs);
      kept.end -= more;
    }
    if (more > capacity() - kept.size()) {
      require(
          window_ >= 0,
          "the cache is full: sequence {} has {} of {} tokens, and {} more do not fit; truncate "
          "it, or create a larger one",
          b, kept.size(), capacity(), more);
      require(more <= kMaxExtent - kept.end, "a sequence may have at most {} tokens", kMaxExtent);
      kept.begin = std::max(kept.begin, kept.end - window_);
    }
    reserved_[b] = i32(kept.size() + more);
    needed.rows = std::max<int64_t>(needed.rows, reserved_[b]);
  }
  if (needed.rows > capacity()) overflow_.emplace(*backend_.library, needed);
  can_abandon_ = overflow_ || tokens.are_held ||
                 std::ranges::equal(kept_, held_, {}, &Range::size, &Range::size);
}

void Cache::attach(attnc_attention_args& args, Range heads) {
  storage().attach(args, heads);
  args.kv_lengths = reserved_.data();
}

bool Cache::has_slid() const {
  return overflow_ || std::ranges::any_of(kept_, [](Range kept) { return kept.begin > 0; });
}

void Cache::claim() {
  for (int64_t b = 0; b < batch(); ++b) {
    const int64_t first = held_[b].begin;
    if (!kept_[b].empty() && (overflow_ || kept_[b].begin > first))
      storage_.move_to_front(b, {kept_[b].begin - first, kept_[b].end - first}, storage(), b);
  }
  if (!can_abandon_) held_ = kept_;
}

void Cache::commit() {
  for (int64_t b = 0; b < batch(); ++b) {
    const Range last = {std::max<int64_t>(reserved_[b] - capacity(), 0), reserved_[b]};
    if (overflow_) overflow_->move_to_front(b, last, storage_, b);
    held_[b] = {kept_[b].begin + last.begin, kept_[b].begin + last.end};
  }
  overflow_.reset();
}

}  // namespace attnc::runtime
