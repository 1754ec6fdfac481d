// The caller's CUDA context: its kernels, its memory, and launches on its streams.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/tensor.h"
#include "runtime/cuda/driver.h"

namespace attnc::runtime::cuda {

struct Gpu {
  explicit Gpu(int device);

  std::string name() const;

  int device;
  int capability;  ///< 86 means compute capability 8.6.
  int multiprocessors;
  int shared_bytes;  ///< The most shared memory that one block can have.
};

/// Returns every GPU of this machine, in the order of their ordinals.
std::vector<Gpu> all_gpus();

/// Makes the GPU's primary context current, unless this thread already has a context on that GPU.
void enter_gpu(int ordinal);

struct GridSize {
  int64_t x, y = 1;
};

/// A kernel that is loaded into a context. It is empty if the library has no such kernel.
struct Function {
  explicit operator bool() const { return handle != nullptr; }

  /// Enqueues the kernel without waiting. `params` is the spec's params struct, if the kernel takes
  /// it.
  template <class Args>
  void launch(GridSize grid, Handle stream, const Args& args,
              std::span<const std::byte> params = {},
              std::span<abi::cuda::TensorMap> maps = {}) const {
    static_assert(sizeof(Args) % sizeof(uint64_t) == 0 && sizeof(Args) <= kMaxArgsBytes);
    enqueue(grid, stream, std::as_bytes(std::span(&args, 1)), params, maps);
  }

  const abi::cuda::Kernel* kernel = nullptr;
  Handle handle = nullptr;
  int64_t resident_blocks = 0;  ///< How many the whole GPU runs at once.

 private:
  static constexpr size_t kMaxArgsBytes = 1024;

  void enqueue(GridSize grid, Handle stream, std::span<const std::byte> args,
               std::span<const std::byte> params, std::span<abi::cuda::TensorMap> maps) const;
};

/// The library, GPU and kernels that the options select in the calling thread's current context.
class Device {
 public:
  explicit Device(const attnc_options& options);

  /// Loads a kernel once for each context. It stays loaded until the context is destroyed.
  Function load(const abi::cuda::Kernel& kernel) const;

  /// Fails unless this device's context is current in the calling thread.
  void require_current() const;

  uint64_t context() const { return context_; }
  const attnc_library& library() const { return *library_; }
  const abi::cuda::TargetKernels& kernels() const { return *kernels_; }
  const Gpu& gpu() const { return gpu_; }

 private:
  const attnc_library* library_;
  uint64_t context_;
  Gpu gpu_;
  const abi::cuda::TargetKernels* kernels_;
};

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

template <class T = void>
T* pointer_to(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Whether work on the stream goes into a graph, and not to the GPU.
bool is_being_captured(Handle stream);

/// Fails if kernels cannot read `pointer`, because such a launch would leave the context unusable.
/// A null pointer passes.
void require_on_device(const void* pointer, std::string_view name, Handle stream = nullptr);

inline void require_on_device(const attnc_tensor& tensor, std::string_view name, Handle stream) {
  require_on_device(is_empty(tensor) ? nullptr : tensor.data, name, stream);
}

/// Returns attnc's memory pool on the current context's GPU.
Handle memory_pool();

/// Calls `use` with memory that is allocated and freed in the order of the stream.
template <class Use>
void with_workspace(size_t size, Handle stream, Use use) {
  Address memory = 0;
  driver().allocate_on_stream(&memory, size, memory_pool(), stream);
  try {
    use(pointer_to(memory));
  } catch (...) {
    driver().free_on_stream.attempt(memory, stream);  // The first failure is the one to report.
    throw;
  }
  driver().free_on_stream(memory, stream);
}

}  // namespace attnc::runtime::cuda
