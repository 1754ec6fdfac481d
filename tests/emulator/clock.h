// Which accesses are ordered before a warp's next one, as a vector clock.
#pragma once

#include <algorithm>
#include <array>

namespace attnc::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMaxWarps = 32;

/// A warp's time advances whenever it synchronises. A clock is after what warp `w` did at every
/// time below `after[w]`.
struct Clock {
  void join(const Clock& other) {
    for (int w = 0; w < kMaxWarps; ++w) {
      after[w] = std::max(after[w], other.after[w]);
      fenced[w] = std::max(fenced[w], other.fenced[w]);
    }
  }

  std::array<int, kMaxWarps> after{};
  std::array<int, kMaxWarps> fenced{};  ///< The same, but with a proxy fence between.
};

/// A thread that accesses shared memory, and its warp's clock.
struct Accessor {
  int thread;
  const Clock& clock;
};

}  // namespace attnc::emulator
