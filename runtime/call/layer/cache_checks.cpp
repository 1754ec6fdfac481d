#include "runtime/call/layer/cache_checks.h"

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {

void check_cache_size(int64_t batch, int64_t capacity) {
  require(batch >= 0 && batch <= kMaxExtent && capacity >= 0 && capacity <= kMaxExtent,
          "a cache of {} sequences of {} tokens was asked for; each must be from 0 to {}", batch,
          capacity, kMaxExtent);
}

void check_cache_window(int64_t kept, int64_t window) {
  require(kept < 0 || (window >= 0 && window <= kept),
          "the cache was created for a layer with a narrower window, and keeps only {} keys before "
          "a query",
          kept);
}

void check_truncation(int64_t sequence, Range held, int64_t window, int64_t to) {
  require(to >= 0 && to <= held.end, "sequence {} has {} tokens, so it cannot be cut to {}",
          sequence, held.end, to);
  require(
      to == 0 || held.begin == 0 || to >= held.begin + window,
      "sequence {} cannot be cut to {} tokens, because the window has dropped its first {}; the "
      "least is {}, or 0",
      sequence, to, held.begin, held.begin + window);
}

void check_sequence_index(int64_t sequence, int64_t batch) {
  require(sequence >= 0 && sequence < batch, "sequence {} was asked for, but the cache has {}",
          sequence, batch);
}

void check_sources(std::span<const int32_t> sources, int64_t batch) {
  require(std::ssize(sources) == batch, "{} sources are listed, but the cache has {} sequences",
          sources.size(), batch);
  for (int64_t b = 0; b < batch; ++b) {
    require(sources[b] >= 0 && sources[b] < batch,
            "sources[{}] is {}, but the sequences are 0 to {}", b, sources[b], batch - 1);
  }
}

}  // namespace attnc::runtime
