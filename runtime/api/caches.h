// The handle of a paged cache, which the layer's entry points take too.
#pragma once

#include <attnc/attnc.h>

#include <span>

#include "runtime/base/error.h"
#include "runtime/cpu/cache/paged_cache.h"

struct attnc_paged_cache {
  attnc::runtime::PagedCache cache;
};

namespace attnc::runtime {

inline std::span<const attnc_sequence> checked_sequences(const attnc_sequence* sequences,
                                                         int64_t count) {
  require(count >= 0 && count <= kMaxExtent, "{} sequences are listed; it must be from 0 to {}",
          count, kMaxExtent);
  require(sequences || count == 0, "sequences is null");
  return {sequences, static_cast<size_t>(count)};
}

}  // namespace attnc::runtime
