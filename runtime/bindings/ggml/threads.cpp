#include "runtime/bindings/ggml/threads.h"

#include <dlfcn.h>
#include <ggml-backend-impl.h>

#include "runtime/bindings/shared/openmp.h"

namespace attnc::ggml {
namespace {

bindings::OpenMp openmp;

/// Looks in the library that holds the CPU back end, so that it finds that one's own runtime.
bool find_openmp() {
  const ggml_backend_device* const cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  Dl_info info{};
  if (!cpu || dladdr(reinterpret_cast<void*>(cpu->iface.get_name), &info) == 0) return false;
  void* const library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return openmp.find_in(library ? library : RTLD_DEFAULT);
}

void run_on_team(void* threads, int32_t count, void (*task)(void*, int32_t), void* data) {
  openmp.run(*static_cast<int32_t*>(threads), count, task, data);
}

}  // namespace

attnc_executor executor_on(int32_t& threads) {
  static const bool found = find_openmp();
  return found ? attnc_executor{run_on_team, &threads} : attnc_executor{};
}

}  // namespace attnc::ggml
