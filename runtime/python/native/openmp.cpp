#include "runtime/python/native/openmp.h"

#include <dlfcn.h>

#include <atomic>

#include "runtime/threads/pool.h"

namespace attnc::python {
namespace {

// GNU's entry point, which Intel's and LLVM's runtimes have too.
using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
std::atomic<Parallel> parallel = nullptr;
int (*team_size)() = nullptr;

void parallel_for(void* /*context*/, int32_t count, void (*task)(void*, int32_t), void* data) {
  const Parallel start = parallel;
  if (!start || count > team_size()) {
    runtime::run_on_pool(count, task, data);
    return;
  }
  struct Job {
    int32_t count;
    void (*task)(void*, int32_t);
    void* data;
    std::atomic<int32_t> next = 0;
  } job = {count, task, data};
  const auto body = [](void* shared) {
    Job& job = *static_cast<Job*>(shared);
    for (int32_t i = job.next++; i < job.count; i = job.next++) job.task(job.data, i);
  };
  // Always the whole team: a smaller one would end threads that the next operator starts again.
  start(body, &job, 0, 0);
}

}  // namespace

bool find_openmp(const std::string& library) {
  void* const handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return false;
  team_size = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_max_threads"));
  if (team_size) parallel = reinterpret_cast<Parallel>(dlsym(handle, "GOMP_parallel"));
  return parallel != nullptr;
}

attnc_executor openmp_executor() { return {parallel_for, nullptr}; }

}  // namespace attnc::python
