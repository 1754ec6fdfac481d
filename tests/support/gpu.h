// What lets the same tests run on a GPU, real or emulated: it reads and writes the host's memory.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

namespace attnc::test {

/// While one exists, a context is current, and Memory can be reached from it.
class GpuScope {
 public:
  explicit GpuScope(int ordinal = 0);
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope();
};

std::optional<int> ordinal_of_capability(int capability);
bool gpu_is_emulated();

// These do nothing outside a scope.

/// For as long as the result lives.
std::shared_ptr<void> share_with_gpu(void* pages, size_t size);
void wait_for_gpu();

}  // namespace attnc::test
