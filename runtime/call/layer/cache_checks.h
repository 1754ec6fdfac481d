// The checks that a layer's cache has on the CPU and on CUDA alike.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/base/range.h"

namespace attnc::runtime {

void check_cache_size(int64_t batch, int64_t capacity);
/// Fails unless a cache that keeps `kept` keys before a query suits a layer with this `window`.
/// Either may be -1, for all.
void check_cache_window(int64_t kept, int64_t window);
/// Fails unless a sequence of a cache, which holds the tokens `held`, can be cut to `to`.
void check_truncation(int64_t sequence, Range held, int64_t window, int64_t to);
void check_sequence_index(int64_t sequence, int64_t batch);
void check_sources(std::span<const int32_t> sources, int64_t batch);

}  // namespace attnc::runtime
