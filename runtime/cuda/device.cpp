#include "runtime/cuda/device.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>

#include "runtime/base/error.h"
#include "runtime/call/arithmetic.h"
#include "runtime/call/library.h"

namespace attnc::runtime::cuda {
namespace {

int attribute(int which, int device) {
  int value = 0;
  driver().device_attribute(&value, which, device);
  return value;
}

/// Returns the context's id, because the address of a destroyed context may be reused.
uint64_t current_context() {
  Handle context = nullptr;
  driver().current_context(&context);
  require(context != nullptr,
          "this thread has no current CUDA context; call cudaSetDevice or cuCtxSetCurrent first");
  unsigned long long id = 0;
  driver().context_id(context, &id);
  return id;
}

int current_device() {
  int device = 0;
  driver().context_device(&device);
  return device;
}

bool can_run(abi::Target target, const Gpu& gpu) {
  const int needed = abi::capability_of(target);
  return target == abi::Target::sm_90a ? gpu.capability == needed : gpu.capability >= needed;
}

/// Returns the target that `wanted` names. For "cuda", that is ATTNC_CUDA_TARGET's, or else the
/// newest one that the GPU runs. sm_90a must be named, since no GPU has run it.
const abi::cuda::TargetKernels& choose_target(const attnc_library& library, const Gpu& gpu,
                                              std::string_view wanted) {
  const char* const forced = std::getenv("ATTNC_CUDA_TARGET");  // NOLINT(concurrency-mt-unsafe)
  if (wanted == "cuda" && forced && *forced) wanted = forced;
  const abi::cuda::TargetKernels* best = nullptr;
  for (const auto& each : std::span(library.cuda_targets, library.cuda_target_count)) {
    const bool named =
        wanted == "cuda" ? each.target != abi::Target::sm_90a : wanted == abi::name_of(each.target);
    if (named && can_run(each.target, gpu)) best = &each;
  }
  if (best) return *best;
  unsupported(
      "target '{}' was asked for on a GPU of capability {}.{}, but library '{}' has {}; generate "
      "it with --target sm_80, which runs on 8.0 and later",
      wanted, gpu.capability / 10, gpu.capability % 10, library.name, list_targets(library));
}

Function load_function(const abi::cuda::Kernel& kernel, const Gpu& gpu) {
  // A cubin loads only on one generation of GPUs, with a driver as new as its ptxas. PTX is the
  // fallback.
  Handle module = nullptr;
  if (!kernel.cubin || driver().load_module.attempt(&module, kernel.cubin) != 0) {
    driver().load_module(&module, kernel.ptx);
  }
  try {
    Handle function = nullptr;
    int blocks = 0;
    driver().find_function(&function, module, kernel.name);
    driver().set_function_attribute(function, kMaxDynamicShared, kernel.shared_bytes);
    driver().occupancy(&blocks, function, kernel.threads, kernel.shared_bytes);
    return {&kernel, function, int64_t{blocks} * gpu.multiprocessors};
  } catch (...) {
    driver().unload_module.attempt(module);  // The first failure is the one to report.
    throw;
  }
}

}  // namespace

Gpu::Gpu(int device)
    : device(device),
      capability((10 * attribute(kMajor, device)) + attribute(kMinor, device)),
      multiprocessors(attribute(kMultiprocessors, device)),
      shared_bytes(attribute(kSharedOptIn, device)) {}

std::string Gpu::name() const {
  std::array<char, 256> text{};
  driver().device_name(text.data(), text.size() - 1, device);
  return text.data();
}

std::vector<Gpu> all_gpus() {
  int count = 0;
  driver().device_count(&count);
  std::vector<Gpu> gpus;
  for (int ordinal = 0, device = 0; ordinal < count; ++ordinal) {
    driver().device(&device, ordinal);
    gpus.emplace_back(device);
  }
  return gpus;
}

void enter_gpu(int ordinal) {
  int device = 0;
  Handle context = nullptr;
  driver().device(&device, ordinal);
  driver().current_context(&context);
  if (context && current_device() == device) return;
  driver().retain_primary_context(&context, device);
  driver().set_context(context);
}

void Function::enqueue(GridSize grid, Handle stream, std::span<const std::byte> args,
                       std::span<const std::byte> params,
                       std::span<abi::cuda::TensorMap> maps) const {
  constexpr size_t kWords = (kMaxArgsBytes + abi::cuda::kMaxParamBytes) / sizeof(uint64_t);
  std::array<uint64_t, kWords> words{};
  std::ranges::copy(params,
                    std::ranges::copy(args, std::as_writable_bytes(std::span(words)).begin()).out);
  std::array<void*, 2 + kWords> pointers{};
  const auto address = [](auto& each) -> void* { return &each; };
  std::ranges::transform(words, std::ranges::transform(maps, pointers.begin(), address).out,
                         address);
  driver().launch(handle, grid.x, grid.y, 1, kernel->threads, 1, 1, kernel->shared_bytes, stream,
                  pointers.data(), nullptr);
}

Device::Device(const attnc_options& options)
    : library_(&checked_library(options)),
      context_(current_context()),
      gpu_(current_device()),
      kernels_(&choose_target(*library_, gpu_, options.target)) {
  checked_arithmetic(options);  // It only permits, and these kernels follow the types alone.
}

Function Device::load(const abi::cuda::Kernel& kernel) const {
  if (!kernel.name) return {};
  if (gpu_.shared_bytes < kernel.room) return load(*kernel.smaller);
  // The key is the kernel's hash, since a new library may be loaded at an unloaded one's address.
  static std::map<std::tuple<uint64_t, abi::Target, uint64_t>, Function> loaded;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Function& function = loaded[{context_, kernels_->target, kernel.hash}];
  if (!function) function = load_function(kernel, gpu_);
  return {&kernel, function.handle, function.resident_blocks};
}

void Device::require_current() const {
  require(current_context() == context_,
          "this was created in another CUDA context than the thread's current one; make that one "
          "current, or create another");
}

bool is_being_captured(Handle stream) {
  int status = 0;
  driver().is_capturing(stream, &status);
  return status != 0;
}

void require_on_device(const void* pointer, std::string_view name, Handle stream) {
  if (!pointer) return;
  Address mapped = 0;
  const int result =
      driver().pointer_attribute.attempt(&mapped, kDevicePointer, address_of(pointer));
  // Memory that a captured graph allocates is not mapped until the graph runs.
  if (result == kInvalidValue && is_being_captured(stream)) return;
  require(result != kInvalidValue,
          "{} is not in this GPU's memory; on CUDA, tensors, lists and "
          "the workspace are all device pointers",
          name);
  check(result, "cuPointerGetAttribute");
  require(mapped == address_of(pointer),
          "{} is host memory that the GPU sees at another address; pass what "
          "cudaHostGetDevicePointer gives",
          name);
}

// The default pool gives its memory back at every synchronisation, and is the application's to
// tune.
Handle memory_pool() {
  static std::map<uint64_t, Handle> pools;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Handle& pool = pools[current_context()];
  if (pool) return pool;

  constexpr uint64_t kKeptBytes = uint64_t{256} << 20;
  const PoolProperties properties = {.device = current_device()};
  // A capture in progress would otherwise forbid this.
  int mode = kRelaxedCapture;
  driver().exchange_capture_mode(&mode);
  Handle made = nullptr;
  const int created = driver().create_pool.attempt(&made, &properties);
  const int set =
      created == 0 ? driver().set_pool_attribute.attempt(made, kReleaseThreshold, &kKeptBytes) : 0;
  if (set != 0) driver().destroy_pool.attempt(made);
  driver().exchange_capture_mode(&mode);
  check(created, "cuMemPoolCreate");
  check(set, "cuMemPoolSetAttribute");
  return pool = made;
}

}  // namespace attnc::runtime::cuda
