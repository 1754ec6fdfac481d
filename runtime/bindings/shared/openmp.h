// A host's OpenMP threads, for attnc's tasks. They spin after each of the host's operations, so
// threads of our own would have to fight them for the cores.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstdint>

namespace attnc::bindings {

/// One OpenMP runtime, of the several that a process may have loaded. It is thread-safe.
class OpenMp {
 public:
  /// Looks in a library from dlopen, and in what that depends on. Returns `is_found()`.
  bool find_in(void* library) {
    team_size_ = reinterpret_cast<TeamSize>(dlsym(library, "omp_get_max_threads"));
    if (team_size_) parallel_ = reinterpret_cast<Parallel>(dlsym(library, "GOMP_parallel"));
    return is_found();
  }

  bool is_found() const { return parallel_ != nullptr; }

  /// The runtime's default for the calling thread.
  int32_t team_size() const { return team_size_.load()(); }

  /// Runs the tasks as an attnc_executor does. `threads` should be the host's whole team, since a
  /// smaller one would end threads that its next operation starts again.
  void run(int32_t threads, int32_t count, void (*task)(void*, int32_t), void* data) const {
    std::atomic<int32_t> next = 0;
    auto drain = [&] {
      for (int32_t i = next++; i < count; i = next++) task(data, i);
    };
    const auto body = [](void* shared) { (*static_cast<decltype(drain)*>(shared))(); };
    parallel_.load()(body, &drain, threads, 0);
  }

 private:
  using TeamSize = int (*)();
  // This is GNU's entry point, which LLVM's and Intel's runtimes have too.
  using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  std::atomic<TeamSize> team_size_ = nullptr;
  std::atomic<Parallel> parallel_ = nullptr;
};

}  // namespace attnc::bindings
