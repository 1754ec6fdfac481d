// The check of a call's chosen keys.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"

namespace attnc::runtime {

/// Finds repeats with a hash table, so that its cost follows the lists and not the cache.
class IndexChecker {
 public:
  IndexChecker(Arena& arena, int64_t most_indices);

  /// Fails if a list has a key that is out of range or repeated. The lengths must be checked first.
  void check(const Problem& problem) const;

 private:
  void check_list(const Problem& problem, const Sequence& s, int64_t head, int64_t query) const;

  int32_t* table_;
};

}  // namespace attnc::runtime
