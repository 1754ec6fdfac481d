// A hash that runs at the speed of memory, to notice that weights have changed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attnc::python {

/// Not for adversaries: a change goes unnoticed about once in 2^32.
uint64_t fingerprint(const void* data, size_t size);

}  // namespace attnc::python
