// Replaces operator new, to count allocations and to make one fail.
#pragma once

#include <cstdint>

namespace attnc::test {

/// Of the calling thread.
struct Allocations {
  int64_t count = 0;
  int64_t bytes = 0;
  int64_t failing = -1;  ///< The one that throws std::bad_alloc, by its `count`.
};

Allocations& allocations();

}  // namespace attnc::test
