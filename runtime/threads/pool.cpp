#include "runtime/threads/pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "runtime/threads/cores.h"

namespace attnc::runtime {
namespace {

using PoolTask = void (*)(void*, int32_t);

/// Spins for long enough to bridge the gap between the phases of a layer. Returns `done()`.
template <class Done>
bool spin_until(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (std::chrono::steady_clock::now() < deadline) {
    for (int i = 0; i < 16; ++i) {
      if (done()) return true;
      relax();
    }
  }
  return done();
}

/// Runs one job at a time.
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  ~Pool() {
    stopping_ = true;
    wake(job_posted_);
    for (std::thread& thread : threads_) thread.join();
  }

  void run(int32_t count, PoolTask task, void* data) {
    grow(count - 1);
    task_ = task;
    data_ = data;
    finished_ = 0;
    tickets_ = count - 1;
    wake(job_posted_);
    task(data, 0);
    const int32_t started = count - 1 - tickets_.exchange(0);
    await(helper_finished_, [&] { return finished_ == started; });
  }

 private:
  void grow(size_t helpers) {
    if (threads_.size() >= helpers) return;
    // New threads inherit the signal mask, and they must not receive the application's signals.
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    try {
      while (threads_.size() < helpers) threads_.emplace_back([this] { help(); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads will do
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  void help() {
    while (!stopping_) {
      await(job_posted_, [&] { return tickets_ > 0 || stopping_; });
      int32_t ticket = tickets_;
      if (ticket > 0 && tickets_.compare_exchange_strong(ticket, ticket - 1)) {
        task_(data_, ticket);
        ++finished_;
        wake(helper_finished_);
      }
    }
  }

  struct Event {
    std::condition_variable changed;
    std::atomic<int> sleepers = 0;
  };

  template <class Done>
  void await(Event& event, Done done) {
    if (spin_until(done)) return;
    std::unique_lock lock(mutex_);
    ++event.sleepers;
    event.changed.wait(lock, done);
    --event.sleepers;
  }

  void wake(Event& event) {
    if (event.sleepers == 0) return;
    const std::scoped_lock lock(mutex_);
    event.changed.notify_all();
  }

  std::vector<std::thread> threads_;
  std::mutex mutex_;
  Event job_posted_, helper_finished_;
  PoolTask task_ = nullptr;
  void* data_ = nullptr;
  std::atomic<int32_t> tickets_ = 0;
  std::atomic<int32_t> finished_ = 0;
  std::atomic<bool> stopping_ = false;
};

// The thread that sets `taken` owns `pool`. Any other caller runs its call on its own thread.
std::atomic<bool> taken = false;
Pool* pool = nullptr;

struct Lifetime {
  // A forked child has none of the threads, and perhaps a locked mutex, so it abandons the pool.
  Lifetime() noexcept {
    pthread_atfork(nullptr, nullptr, [] {
      pool = nullptr;
      taken = false;
    });
  }
  // The threads must be gone before the library is unloaded.
  ~Lifetime() {
    if (!taken.exchange(true)) delete pool;
  }
  Lifetime(const Lifetime&) = delete;
  Lifetime& operator=(const Lifetime&) = delete;
} const lifetime;

}  // namespace

void run_on_pool(int32_t count, PoolTask task, void* data) {
  if (taken.exchange(true)) {
    task(data, 0);
    return;
  }
  if (!pool) pool = new (std::nothrow) Pool;
  if (pool) {
    pool->run(count, task, data);
  } else {
    task(data, 0);
  }
  taken = false;
}

}  // namespace attnc::runtime
