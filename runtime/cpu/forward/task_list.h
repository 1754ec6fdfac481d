// How a batch is divided into tasks.
//
// The rows of a sequence that share a key head are cut into items. With chosen keys, those of each
// query are, since it walks its own list. A short sequence's keys are also
// cut into splits, whose partial results merge in order. What is computed depends on the sequence
// alone; the thread count decides only how tall the items are, and whether one thread takes all the
// splits of an item or they are spread.
//
// Where a cache has its heads inside its tokens or its pages, one head's rows are slow to read
// alone. An item of decode then takes a stripe of neighbouring key heads, each in turn for each
// block.
//
// A head with few rows and keys takes little longer than it does to set up. A task then takes a run
// of such items, one key head after another, and they share that work.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/base/tensor.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/tiles/partial.h"

namespace attnc::runtime {

/// The ranges of keys whose partial results are merged for a sequence.
class Splits {
 public:
  static constexpr int64_t kMaxQueries = 16;  ///< Longer sequences have rows enough to share.
  static constexpr int64_t kMinKeys = 1024;
  static constexpr int64_t kMaxCount = 64;

  Splits(const Problem& problem, const Sequence& sequence);

  int64_t count() const { return count_; }
  Range operator[](int64_t split) const {
    return {(first_ + split) * size_, (first_ + split + 1) * size_};
  }

 private:
  int64_t size_ = kMaxExtent, first_ = 0, count_ = 1;
};

/// Where the spread splits of one item leave their partial results.
class SplitResults {
 public:
  SplitResults(std::byte* memory, int64_t rows, int64_t padded_width)
      : memory_(memory), rows_(rows), padded_width_(padded_width) {}

  size_t size(int64_t splits) const { return kCacheLine + (splits * slot_size()); }
  void clear() const { *reinterpret_cast<int64_t*>(memory_) = 0; }
  Partial slot(int64_t split) const;

  /// Counts one more split as done, and returns how many are.
  int64_t arrive() const;

 private:
  size_t slot_size() const { return size_of<Partial>(rows_, padded_width_) - kCacheLine; }

  std::byte* memory_;
  int64_t rows_, padded_width_;
};

struct Task {
  Sequence sequence;
  const abi::Products* products;
  Range heads, rows;
  int64_t run;    ///< How many items it takes, of which `heads` are the first one's.
  bool is_far;    ///< Whether the call has so many runs that they cannot all be in L2.
  int64_t split;  ///< -1: all of them.
  SplitResults split_results;
};

class TaskList {
 public:
  /// The most rows that an item may have.
  static int64_t max_rows(const Selection& selection, const Extents& largest);

  TaskList(Arena& arena, const Selection& selection, const Extents& largest, int64_t threads);

  /// Returns the executor with only as many threads as the problem can use.
  Executor divide(const Problem& problem, const Executor& available);

  int64_t task_count() const { return task_count_; }
  Task task(const Problem& problem, int64_t index) const;

 private:
  struct Entry {
    const abi::Products* products;
    int64_t first_task;
    int64_t stripe;  // key heads in each item
    int64_t items;   // for each walk of each stripe
    int64_t splits;  // tasks for each item
    std::byte* split_results;
    int64_t run = 1;  // items in each task
  };

  /// The most key heads, up to `limit`, that an item of this sequence should take.
  int64_t stripe_of(const Problem& problem, const Sequence& s, double limit) const;
  SplitResults split_results(const Entry& entry, int64_t rows, int64_t item) const;

  const Selection& selection_;
  int64_t padded_width_;
  Entry* entries_;
  size_t spread_size_;
  std::byte* spread_;
  int64_t task_count_ = 0, threads_ = 1;
};

}  // namespace attnc::runtime
