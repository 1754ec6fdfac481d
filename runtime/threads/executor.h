// Shares tasks among threads, which come from the caller's executor or from attnc's pool.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "runtime/base/error.h"
#include "runtime/base/float_mode.h"
#include "runtime/base/range.h"
#include "runtime/threads/pool.h"

namespace attnc::runtime {

struct Executor {
  static constexpr int64_t kMaxThreads = 1024;

  int64_t threads = 1;
  attnc_executor custom = {};
  attnc_interrupt interrupt = {};

  /// Returns a copy with fewer threads if the work is small, since each takes a microsecond or two
  /// to join in.
  Executor for_work(double multiply_adds) const {
    constexpr double kWorthAThread = 3e5;
    const double useful = std::min(multiply_adds / kWorthAThread, static_cast<double>(threads));
    return {std::max<int64_t>(1, static_cast<int64_t>(useful)), custom, interrupt};
  }

  /// Hands out the tasks from 0 to count - 1 in order, to whichever thread is free.
  class Queue {
   public:
    Queue(int64_t count, int64_t threads, const attnc_interrupt& interrupt)
        : count_(count),
          threads_(threads),
          grain_(1 + (count / (threads * 256))),
          interrupt_(interrupt) {}

    /// Asks the caller's interrupt callback. After its first yes, this returns true on every
    /// thread.
    bool should_stop() {
      if (!stopped_ && interrupt_.should_stop && interrupt_.should_stop(interrupt_.context) != 0)
        stopped_ = true;
      return stopped_;
    }
    bool stopped() const { return stopped_; }

    /// Guesses which task a thread will get after `task`, so that its data can be prefetched.
    int64_t likely_after(int64_t task) const {
      return std::min(task + (grain_ == 1 ? threads_ : 1), count_ - 1);
    }

    template <class Run>
    void drain(Run run) {
      for (int64_t first = 0; (first = next_.fetch_add(grain_)) < count_;) {
        for (int64_t task = first; task < std::min(first + grain_, count_); ++task) {
          if (should_stop()) return;
          run(task);
        }
      }
    }

   private:
    int64_t count_, threads_, grain_;
    attnc_interrupt interrupt_;
    std::atomic<bool> stopped_ = false;
    std::atomic<int64_t> next_ = 0;
  };

  /// Calls `work(thread, queue)` on up to `threads` threads, each with its own `thread` index.
  /// Fails if the caller interrupts it. `work` must not throw, and so must not allocate, because
  /// unwinding would free the stack that the other threads still use.
  template <class Work>
  void share(int64_t tasks, Work work) const {
    const int32_t count = i32(std::min(threads, tasks));
    if (count == 0) return;
    struct Job {
      Work& work;
      Queue queue;
    } job = {work, {tasks, count, interrupt}};
    const auto entry = [](void* data, int32_t thread) {
      const FloatMode mode(FloatMode::kFlushed);
      Job& job = *static_cast<Job*>(data);
      job.work(thread, job.queue);
    };
    if (count == 1) {
      entry(&job, 0);
    } else if (custom.parallel_for) {
      custom.parallel_for(custom.context, count, entry, &job);
    } else {
      run_on_pool(count, entry, &job);
    }
    if (job.queue.stopped()) throw_failure(ATTNC_INTERRUPTED, "the call was interrupted", {});
  }
};

}  // namespace attnc::runtime
