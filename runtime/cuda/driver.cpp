#include "runtime/cuda/driver.h"

#include <dlfcn.h>

#include "runtime/base/error.h"

namespace attnc::runtime::cuda {
namespace {

const char* text_of(const Driver& entries, int result) {
  const char* text = nullptr;
  return entries.error_text.attempt(result, &text) == 0 && text ? text : "unknown error";
}

}  // namespace

void* find_entry(const char* name) {
  // The library is never closed, because the driver's threads and modules outlive any call.
  static void* const library = [] {
    void* const handle = dlopen("libcuda.so.1", RTLD_NOW);
    if (handle) return handle;
    unsupported(
        "CUDA was asked for, but NVIDIA's driver cannot be loaded ({}); install it, or use "
        "a CPU target",
        dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
  }();
  void* const entry = dlsym(library, name);
  if (!entry) unsupported("NVIDIA's driver has no {}; attnc needs one for CUDA 12 or later", name);
  return entry;
}

const Driver& driver() {
  static const Driver loaded = [] {
    const Driver entries;
    if (const int result = entries.init.attempt(0); result != 0) {
      unsupported("CUDA was asked for, but cuInit failed: {} ({}); use a CPU target",
                  text_of(entries, result), result);
    }
    return entries;
  }();
  return loaded;
}

void check(int result, const char* call) {
  if (result == 0) return;
  const char* const text = text_of(driver(), result);
  throw_failure(result == kOutOfMemory ? ATTNC_OUT_OF_MEMORY : ATTNC_DEVICE_ERROR,
                "{} failed: {} ({})", fmt::make_format_args(call, text, result));
}

}  // namespace attnc::runtime::cuda
