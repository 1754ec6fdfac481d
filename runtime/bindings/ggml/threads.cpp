#include "runtime/bindings/ggml/threads.h"

#include <dlfcn.h>
#include <ggml-backend-impl.h>

#include <atomic>

namespace attnc::ggml {
namespace {

// This is GNU's entry point, which LLVM's and Intel's runtimes have too.
using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

/// Looks in the library that holds the CPU back end, so that it finds that one's own runtime.
Parallel find_openmp() {
  const ggml_backend_device* const cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  Dl_info info{};
  if (!cpu || dladdr(reinterpret_cast<void*>(cpu->iface.get_name), &info) == 0) return nullptr;
  void* const library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Parallel>(dlsym(library ? library : RTLD_DEFAULT, "GOMP_parallel"));
}

Parallel openmp() {
  static const Parallel found = find_openmp();
  return found;
}

void run_on_team(void* threads, int32_t count, void (*task)(void*, int32_t), void* data) {
  std::atomic<int32_t> next = 0;
  auto drain = [&] {
    for (int32_t i = next++; i < count; i = next++) task(data, i);
  };
  // A smaller team would end threads that ggml's next operation starts again.
  openmp()([](void* body) { (*static_cast<decltype(drain)*>(body))(); }, &drain,
           *static_cast<int32_t*>(threads), 0);
}

}  // namespace

attnc_executor executor_on(int32_t& threads) {
  return openmp() ? attnc_executor{run_on_team, &threads} : attnc_executor{};
}

}  // namespace attnc::ggml
