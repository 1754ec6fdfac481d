// What block skipping makes of a call's tiles, found without any keys or values.
#pragma once

#include <cstdint>
#include <functional>

#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/visibility.h"

namespace attnc::runtime {

/// Numbers the rows of tiles of a whole call, and classifies them as the workers would.
class TileCensus {
 public:
  struct Entry {
    const QueryRows& rows;
    Range keys;
    abi::Visibility visibility;
    int64_t computed = 0;  ///< The pairs that are left when a mixed tile's ends are trimmed.

    /// How many of these keys a row sees. An expression that reads `s` is given 0.
    int64_t visible(int64_t row, Range among) const;

    const float* scores = nullptr;  ///< Null if `visibility` says it all.
  };

  /// Every sequence must have the same lengths.
  TileCensus(const Selection& selection, const Problem& problem);

  const abi::Blocking& blocking() const { return blocking_; }
  /// How many rows of tiles each key head of each sequence has.
  int64_t strips() const;
  void visit(int64_t sequence, int64_t kv_head, int64_t strip,
             const std::function<void(const Entry&)>& visitor);

 private:
  struct Scratch {
    Scratch(Arena& arena, const Selection& selection, const Problem* problem = nullptr);

    QueryRows rows;
    Visibility visibility;
    float* scores;
  };

  void evaluate(Range keys, int32_t steps) const;

  const Selection& selection_;
  const Problem& problem_;
  abi::Blocking blocking_;
  Buffer memory_;
  Arena arena_;
  Scratch scratch_;
};

}  // namespace attnc::runtime
