// The CUDA driver, which is loaded on first use so that one binary runs with or without a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "runtime/abi/kernel_abi.h"

namespace attnc::runtime::cuda {

using abi::cuda::Address;

/// A context, module, function or stream.
using Handle = void*;

/// These are values of the driver API's enums, so that building needs no CUDA headers.
inline constexpr int kInvalidValue = 1, kOutOfMemory = 2;
inline constexpr int kMultiprocessors = 16, kMajor = 75, kMinor = 76, kSharedOptIn = 97;
inline constexpr int kMaxDynamicShared = 8;
inline constexpr int kDevicePointer = 3;
inline constexpr int kReleaseThreshold = 4, kRelaxedCapture = 2;
inline constexpr int kUint16 = 1, kSwizzle128 = 3, kPromote128 = 2;

/// CUmemPoolProps, for pinned memory on one device that no other process shares.
struct PoolProperties {
  int allocation_type = 1, handle_types = 0, location_type = 1, device;
  std::array<uint64_t, 9> unused{};
};

/// Fails, naming the call and the driver's error, unless `result` is 0.
void check(int result, const char* call);

/// Returns the address of a driver function. Fails if there is no driver, or it is too old.
void* find_entry(const char* name);

/// A function of the driver. Calling it checks its result.
template <class... Parameters>
class Entry {
 public:
  explicit Entry(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(find_entry(name))) {}

  void operator()(Parameters... arguments) const { check(attempt(arguments...), name_); }
  int attempt(Parameters... arguments) const { return function_(arguments...); }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

struct Driver {
  Entry<unsigned> init{"cuInit"};
  Entry<int, const char**> error_text{"cuGetErrorString"};
  Entry<int*> device_count{"cuDeviceGetCount"};
  Entry<int*, int> device{"cuDeviceGet"};
  Entry<char*, int, int> device_name{"cuDeviceGetName"};
  Entry<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Entry<Handle*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Entry<Handle*> current_context{"cuCtxGetCurrent"};
  Entry<Handle> set_context{"cuCtxSetCurrent"};
  Entry<Handle> push_context{"cuCtxPushCurrent_v2"};
  Entry<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  Entry<> synchronize{"cuCtxSynchronize"};
  Entry<int*> context_device{"cuCtxGetDevice"};
  Entry<Handle, unsigned long long*> context_id{"cuCtxGetId"};
  Entry<Handle*, const void*> load_module{"cuModuleLoadData"};
  Entry<Handle> unload_module{"cuModuleUnload"};
  Entry<Handle*, Handle, const char*> find_function{"cuModuleGetFunction"};
  Entry<Handle, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Entry<int*, Handle, int, size_t> occupancy{"cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Entry<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
        void**, void**>
      launch{"cuLaunchKernel"};
  Entry<Handle*, const PoolProperties*> create_pool{"cuMemPoolCreate"};
  Entry<Handle, int, const uint64_t*> set_pool_attribute{"cuMemPoolSetAttribute"};
  Entry<Handle> destroy_pool{"cuMemPoolDestroy"};
  Entry<Address*, size_t, Handle, Handle> allocate_on_stream{"cuMemAllocFromPoolAsync"};
  Entry<Address, Handle> free_on_stream{"cuMemFreeAsync"};
  Entry<Address*, size_t> allocate{"cuMemAlloc_v2"};
  Entry<Address> free{"cuMemFree_v2"};
  Entry<Address, Address, size_t> copy{"cuMemcpy"};
  Entry<Address, unsigned char, size_t, Handle> fill_on_stream{"cuMemsetD8Async"};
  Entry<Handle, int*> is_capturing{"cuStreamIsCapturing"};
  Entry<void*, int, Address> pointer_attribute{"cuPointerGetAttribute"};
  Entry<abi::cuda::TensorMap*, int, uint32_t, Address, const uint64_t*, const uint64_t*,
        const uint32_t*, const uint32_t*, int, int, int, int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
  Entry<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
};

/// Loads and initialises the driver once. Fails with ATTNC_UNSUPPORTED without a driver or a GPU.
const Driver& driver();

}  // namespace attnc::runtime::cuda
