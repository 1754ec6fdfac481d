#include "tests/support/gpu.h"

#include <algorithm>
#include <attnc/attnc.hpp>

#include "runtime/base/error.h"
#include "runtime/cuda/device.h"

namespace attnc::test {
namespace {

using runtime::cuda::Entry;

int scopes = 0;

template <class Call>
void checked(Call call) {
  check(runtime::guarded(call));
}

}  // namespace

GpuScope::GpuScope(int ordinal) {
  checked([&] { runtime::cuda::enter_gpu(ordinal); });
  ++scopes;
}

GpuScope::~GpuScope() { --scopes; }

std::optional<int> ordinal_of_capability(int capability) {
  std::vector<runtime::cuda::Gpu> gpus;
  checked([&] { gpus = runtime::cuda::all_gpus(); });
  const auto found = std::ranges::find(gpus, capability, &runtime::cuda::Gpu::capability);
  return found == gpus.end() ? std::nullopt : std::optional<int>(found - gpus.begin());
}

bool gpu_is_emulated() { return runtime::cuda::all_gpus().front().name().starts_with("Emulated"); }

std::shared_ptr<void> share_with_gpu(void* pages, size_t size) {
  constexpr unsigned kPortableAndMapped = 3;
  if (scopes == 0 || size == 0) return nullptr;
  checked([&] {
    Entry<void*, size_t, unsigned>("cuMemHostRegister_v2")(pages, size, kPortableAndMapped);
  });
  return {pages, [](void* start) { Entry<void*>("cuMemHostUnregister").attempt(start); }};
}

void wait_for_gpu() {
  if (scopes > 0) checked([] { Entry<>("cuCtxSynchronize")(); });
}

}  // namespace attnc::test
