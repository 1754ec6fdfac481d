// How the backward pass is shared among threads.
//
// Every query row adds to the gradients of the keys that it sees, and the order of those sums must
// not depend on the threads. So the items of a key head run as a relay, in a *lane* that holds the
// sums: an item adds to a block of keys only when the one before it has left that block. A thread
// keeps to a lane of its own while there is work for it, and then joins another's relay.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <mutex>
#include <optional>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// The sums of one key head, whose rows are padded to whole vectors.
struct KeySums {
  float *d_keys, *d_values;
};

class Relay {
  struct Lane;

 public:
  /// One item's turn in a lane.
  class Leg {
   public:
    /// Waits until the earlier items have left `keys`, and leaves all keys before those.
    void enter(Range keys) const;
    /// Waits until the earlier items have finished.
    void catch_up() const { await(kEnd); }

    Sequence sequence;
    int64_t kv_head;
    Range rows;  ///< As QueryRows numbers them. Empty if the sequence has no queries.
    KeySums sums;
    bool is_first, is_last;

   private:
    friend Relay;
    static constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();
    void await(int64_t key) const;

    Lane* lane_;
    int64_t* reached_;
  };

  /// Which key heads add to the same memory, and so must follow each other in one lane.
  struct Sharing {
    bool batch, heads;
  };

  Relay(Arena& arena, const Selection& selection, const Extents& largest, int64_t threads);

  /// Returns the executor with only as many threads as the problem can use.
  Executor start(const Problem& problem, Sharing sharing, const Executor& available);

  /// Nothing, once every item has been claimed. A leg waits only for legs that are running.
  std::optional<Leg> claim(int64_t thread);
  /// Of a leg that has caught up.
  void finish(const Leg& leg);

 private:
  struct Lane {
    Lane(Arena& arena, const Selection& selection, int64_t items, int64_t keys);

    KeySums sums;
    int64_t* reached;  // by each item: it and all before it are done with the keys below this
    Range heads;       // those of its chain that are not finished, the first being under way
    Range items;       // not yet claimed
    bool busy = false;
  };

  int64_t items_in(int64_t queries) const;
  std::pair<Sequence, int64_t> locate(int64_t head) const;
  void refill(Lane& lane);
  Leg take(Lane& lane);

  const Selection& selection_;
  int64_t group_;
  Lane* lanes_;
  size_t pool_size_;
  std::byte* pool_;

  const Problem* problem_ = nullptr;
  Sharing sharing_{};
  int64_t lane_count_ = 0, chain_length_ = 1;
  Range waiting_;          // key heads, numbered so that a chain is a run
  int64_t unstarted_ = 0;  // those, and the ones that wait in a lane
  std::mutex mutex_;
};

}  // namespace attnc::runtime
