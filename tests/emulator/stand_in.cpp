// The part of CUDA's driver API that attnc uses, over the emulator. Device memory is the process's
// own, and a launch has ended when its call returns.
#include "tests/emulator/stand_in.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

namespace attnc::stand_in {
namespace {

enum Result : int16_t {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kNoBinary = 209,
  kInvalidPtx = 218,
  kInvalidHandle = 400,
  kNotFound = 500,
  kIllegalAddress = 700,
  kLaunchFailed = 719,
  kNotCapturable = 900,
};

constexpr int kMapBytes = 128;
static_assert(sizeof(emulator::TensorMap) <= kMapBytes);

using Graph = std::vector<std::function<void()>>;

struct Refusal {
  Result result;
  std::string reason;
};

struct Module {
  emulator::Program program;
  const Gpu* context;
  int shared_limit = 48 << 10;
};

thread_local const Gpu* current = nullptr;
thread_local std::vector<const Gpu*> pushed_aside;
thread_local std::string last_reason;
std::mutex mutex;
bool has_faulted = false;

/// The allocations that a GPU can reach. Each maps its end address to its size.
std::map<const char*, size_t>& reachable() {
  static std::map<const char*, size_t> blocks;
  return blocks;
}

void require(bool holds, Result result, const char* reason) {
  if (!holds) throw Refusal{result, reason};
}

const Gpu& context() {
  require(current != nullptr, kInvalidContext, "no context is current");
  return *current;
}

const Gpu& gpu(int device) {
  require(device >= 0 && device < std::ssize(kGpus), kInvalidDevice, "there is no such device");
  return kGpus.at(device);
}

void require_no_capture() {
  require(!controls().capturing, kNotCapturable, "this call cannot be captured");
}

template <class Body>
int call(const char* name, Body body) {
  const std::scoped_lock lock(mutex);
  try {
    ++controls().calls[name];
    require(!has_faulted, kIllegalAddress, "a planted illegal address");
    require(controls().failing != name, kOutOfMemory, "a planted failure");
    body();
    return 0;
  } catch (const Refusal& refusal) {
    last_reason = refusal.reason;
    return refusal.result;
  }
}

/// A driver's modules last as long as its contexts, so they are not leaks.
std::set<Module*>& loaded_modules() {
  static auto* const modules = new std::set<Module*>;
  return *modules;
}

Module* load(const char* image) {
  require_no_capture();
  require(!std::string_view(image).starts_with("\177ELF"), kNoBinary, "cubins are not emulated");
  try {
    auto module = std::make_unique<Module>(emulator::Program(image), &context());
    require(module->program.capability <= context().capability, kInvalidPtx, "the PTX is too new");
    require(!module->program.is_specific || module->program.capability == context().capability,
            kInvalidPtx, "the PTX is for one older GPU");
    return module.release();
  } catch (const emulator::Fault& fault) {
    throw Refusal{kInvalidPtx, fault.what()};
  }
}

void run_now(const std::function<void()>& kernel) {
  try {
    kernel();
  } catch (const emulator::Fault& fault) {
    throw Refusal{kLaunchFailed, fault.what()};
  }
}

void submit(const std::function<void()>& work) {
  controls().capturing ? controls().graph.push_back(work) : run_now(work);
}

void enqueue(const Module& module, emulator::Launch launch, void** parameters, void* stream) {
  const emulator::Program& program = module.program;
  const auto [x, y, z] = launch.grid;
  require(module.context == &context(), kInvalidHandle, "the function is of another context");
  require(std::min({x, y, z}) > 0 && x <= INT32_MAX && std::max(y, z) <= UINT16_MAX, kInvalidValue,
          "the grid is out of range");
  require(launch.threads > 0 && launch.threads <= 1024 && launch.threads % emulator::kLanes == 0 &&
              (program.required_threads == 0 || program.required_threads == launch.threads),
          kInvalidValue, "the block has a wrong size");
  require(launch.shared_bytes <= module.shared_limit, kInvalidValue, "too much shared memory");
  for (const auto& parameter : program.parameters) {
    if (parameter.bytes == kMapBytes) {
      launch.arguments.push_back(launch.maps.size());
      std::memcpy(&launch.maps.emplace_back(), *parameters++, sizeof(emulator::TensorMap));
    } else {
      std::memcpy(&launch.arguments.emplace_back(), *parameters++, parameter.bytes);
    }
  }

  // A test's child process can so meet a fault, after which a GPU fails every call.
  const char* const faulty =
      std::getenv("STAND_IN_FAULTY_KERNEL");  // NOLINT(concurrency-mt-unsafe)
  has_faulted = faulty && program.name.find(faulty) != std::string::npos;

  launch.is_reversed = controls().reverses_blocks;
  controls().launches.push_back({program.name, stream, int64_t{x} * y * z});
  submit([&program, launch] { emulator::run(program, launch, controls().counters); });
}

int attribute(int which, const Gpu& of) {
  const std::map<int, int> values = {{16, of.multiprocessors},
                                     {75, of.capability / 10},
                                     {76, of.capability % 10},
                                     {97, of.shared_bytes}};
  require(values.contains(which), kInvalidValue, "that attribute is not emulated");
  return values.at(which);
}

void allocate(char** memory, size_t size) {
  require(size > 0, kInvalidValue, "the size is 0");
  *memory = static_cast<char*>(std::aligned_alloc(256, (size + 255) / 256 * 256));
  require(*memory != nullptr, kOutOfMemory, "out of memory");
  std::memset(*memory, 0xFF, size);
  reachable()[*memory + size] = size;
  ++controls().live_allocations;
}

auto block_of(const char* address) {
  const auto block = reachable().upper_bound(address);
  require(block != reachable().end() && address >= block->first - block->second, kInvalidValue,
          "that is not device memory");
  return block;
}

}  // namespace

Controls& controls() {
  static Controls only;
  return only;
}

// NOLINTBEGIN(readability-identifier-naming, bugprone-easily-swappable-parameters): NVIDIA's API.
#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorString(int /*result*/, const char** text) {
  *text = last_reason.c_str();
  return 0;
}

int cuInit(unsigned flags) {
  return call(__func__, [&] { require(flags == 0, kInvalidValue, "flags must be 0"); });
}

int cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = kGpus.size(); });
}

int cuDeviceGet(int* device, int ordinal) {
  // A test's child process can so be given another first GPU.
  const char* const first = std::getenv("STAND_IN_FIRST_GPU");  // NOLINT(concurrency-mt-unsafe)
  if (first && ordinal == 0) ordinal = std::stoi(first);
  return call(__func__, [&] { *device = static_cast<int>(&gpu(ordinal) - kGpus.data()); });
}

int cuDeviceGetName(char* name, int size, int device) {
  return call(__func__,
              [&] { std::snprintf(name, size, "Emulated sm_%d", gpu(device).capability); });
}

int cuDeviceGetAttribute(int* value, int which, int device) {
  return call(__func__, [&] { *value = attribute(which, gpu(device)); });
}

int cuDevicePrimaryCtxRetain(const Gpu** made, int device) {
  return call(__func__, [&] { *made = &gpu(device); });
}

int cuCtxGetCurrent(const Gpu** found) {
  return call(__func__, [&] { *found = current; });
}

int cuCtxSetCurrent(const Gpu* wanted) {
  return call(__func__, [&] { current = wanted; });
}

int cuCtxPushCurrent_v2(const Gpu* wanted) {
  return call(__func__, [&] { pushed_aside.push_back(std::exchange(current, wanted)); });
}

int cuCtxPopCurrent_v2(const Gpu** popped) {
  return call(__func__, [&] {
    require(!pushed_aside.empty(), kInvalidContext, "no context was pushed");
    *popped = std::exchange(current, pushed_aside.back());
    pushed_aside.pop_back();
  });
}

int cuCtxGetDevice(int* device) {
  return call(__func__, [&] { *device = static_cast<int>(&context() - kGpus.data()); });
}

int cuCtxGetId(const Gpu* of, unsigned long long* id) {
  return call(__func__, [&] { *id = of - kGpus.data(); });
}

int cuCtxSynchronize() {
  return call(__func__, [] { context(), require_no_capture(); });
}

int cuStreamIsCapturing(void* /*stream*/, int* status) {
  return call(__func__, [&] { *status = controls().capturing ? 1 : 0; });
}

int cuModuleLoadData(Module** module, const char* image) {
  return call(__func__, [&] { loaded_modules().insert(*module = load(image)); });
}

int cuModuleUnload(Module* module) {
  return call(__func__, [&] {
    loaded_modules().erase(module);
    delete module;
  });
}

int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  return call(__func__, [&] {
    require(module->program.name == name, kNotFound, "the module has no such kernel");
    *function = module;
  });
}

int cuFuncSetAttribute(Module* function, int which, int value) {
  return call(__func__, [&] {
    require(which == 8 && value <= context().shared_bytes, kInvalidValue, "too much shared memory");
    function->shared_limit = value;
  });
}

/// Only ptxas knows a kernel's registers, so they are no limit here. The driver reserves a kilobyte
/// of shared memory for each block.
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const Module* function, int threads,
                                                size_t shared_bytes) {
  return call(__func__, [&] {
    const int shared = static_cast<int>(shared_bytes);
    const int fitting = (context().shared_bytes + 1024) / (shared + 1024);
    *blocks = shared > function->shared_limit ? 0 : std::min({fitting, 2048 / threads, 32});
  });
}

int cuLaunchKernel(const Module* function, unsigned x, unsigned y, unsigned z, int threads,
                   int height, int depth, int shared_bytes, void* stream, void** parameters,
                   void** extra) {
  return call(__func__, [&] {
    require(height == 1 && depth == 1 && !extra, kInvalidValue, "that launch is not emulated");
    enqueue(*function, {{x, y, z}, threads, context().capability >= 90 ? 1024 : 0, shared_bytes},
            parameters, stream);
  });
}

int cuMemAllocAsync(char** memory, size_t size, void* /*stream*/) {
  return call(__func__, [&] { allocate(memory, size); });
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  return call(__func__, [&] { std::swap(*mode, controls().capture_mode); });
}

int cuMemPoolCreate(void** pool, const std::array<int, 4>* properties) {
  return call(__func__, [&] {
    if (controls().capture_mode != 2) require_no_capture();
    const auto [type, handles, kind, device] = *properties;
    require(type == 1 && handles == 0 && kind == 1, kInvalidValue, "that pool is not emulated");
    *pool = const_cast<Gpu*>(&gpu(device));
  });
}

int cuMemPoolSetAttribute(void* /*pool*/, int which, const uint64_t* value) {
  return call(__func__, [&] {
    require(which == 4, kInvalidValue, "that attribute is not emulated");
    controls().release_threshold = *value;
  });
}

int cuMemPoolDestroy(void* /*pool*/) {
  return call(__func__, [] {});
}

int cuMemAllocFromPoolAsync(char** memory, size_t size, void* pool, void* /*stream*/) {
  return call(__func__, [&] {
    require(pool == &context(), kInvalidValue, "the pool is another GPU's");
    allocate(memory, size);
  });
}

int cuStreamCreate(void** stream, unsigned /*flags*/) {
  return call(__func__, [&] { *stream = new char; });
}

int cuStreamDestroy_v2(const char* stream) {
  return call(__func__, [&] { delete stream; });
}

int cuStreamSynchronize(void* /*stream*/) { return call(__func__, require_no_capture); }

int cuStreamBeginCapture_v2(void* stream, int /*mode*/) {
  return call(__func__, [&] {
    require(stream != nullptr, kNotCapturable, "the default stream cannot be captured");
    controls().graph.clear();
    controls().capturing = true;
  });
}

int cuStreamEndCapture(void* /*stream*/, Graph** graph) {
  return call(__func__, [&] {
    require(std::exchange(controls().capturing, false), kInvalidValue, "nothing is being captured");
    *graph = new Graph(std::exchange(controls().graph, {}));
  });
}

int cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph,
                                unsigned long long /*flags*/) {
  return call(__func__, [&] { *executable = new Graph(*graph); });
}

int cuGraphLaunch(const Graph* executable, void* /*stream*/) {
  return call(__func__, [&] {
    for (const auto& node : *executable) run_now(node);
  });
}

int cuGraphDestroy(Graph* graph) {
  return call(__func__, [&] { delete graph; });
}

int cuGraphExecDestroy(Graph* executable) {
  return call(__func__, [&] { delete executable; });
}

/// This checks the limits that the driver documents, for the maps that are emulated.
int cuTensorMapEncodeTiled(emulator::TensorMap* map, int type, uint32_t rank, const std::byte* data,
                           const uint64_t* extents, const uint64_t* strides, const uint32_t* box,
                           const uint32_t* steps, int interleave, int swizzle, int /*promotion*/,
                           int fill) {
  return call(__func__, [&] {
    const auto valid = [](bool holds, const char* reason) {
      require(holds, kInvalidValue, reason);
    };
    valid((type == 1 || type == 6 || type == 9) && rank >= 1 && rank <= 5 && interleave == 0 &&
              swizzle >= 1 && swizzle <= 3 && fill == 0 && 2 * box[0] == 16U << swizzle,
          "that tensor map is not emulated");
    valid(reinterpret_cast<uintptr_t>(map) % 64 == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0,
          "a tensor map or its data is misaligned");
    *map = {emulator::TensorMap::kMark,
            static_cast<uint16_t>(rank),
            static_cast<uint16_t>(16 << swizzle),
            data,
            {},
            {2}};
    for (uint32_t axis = 0; axis < rank; ++axis) {
      valid(extents[axis] > 0 && extents[axis] <= uint64_t{1} << 32 && box[axis] > 0 &&
                box[axis] <= 256 && steps[axis] == 1,
            "a tensor map's extent or box is out of range");
      map->extents.at(axis) = extents[axis];
      map->box.at(axis) = box[axis];
      if (axis == 0) continue;
      valid(strides[axis - 1] % 16 == 0 && strides[axis - 1] < uint64_t{1} << 40,
            "a tensor map's stride is out of range");
      map->strides.at(axis) = strides[axis - 1];
    }
  });
}

int cuMemFreeAsync(char* memory, void* /*stream*/) {
  return call(__func__, [&] {
    reachable().erase(block_of(memory));
    --controls().live_allocations;
    if (!controls().capturing) std::free(memory);  // A graph keeps its memory.
  });
}

int cuMemAlloc_v2(char** memory, size_t size) {
  return call(__func__, [&] { context(), require_no_capture(), allocate(memory, size); });
}

int cuMemFree_v2(char* memory) {
  return call(__func__, [&] {
    context();
    if (controls().capture_mode != 2) require_no_capture();
    reachable().erase(block_of(memory));
    --controls().live_allocations;
    std::free(memory);
  });
}

int cuMemsetD8Async(char* memory, unsigned char value, size_t size, void* /*stream*/) {
  return call(__func__, [&] { submit([=] { std::memset(memory, value, size); }); });
}

int cuMemHostRegister_v2(char* memory, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] {
    require(size <= size_t{1} << 30, kOutOfMemory, "a real driver would pin all of that");
    reachable()[memory + size] = size;
  });
}

int cuMemHostUnregister(char* memory) {
  return call(__func__, [&] { reachable().erase(block_of(memory)); });
}

int cuMemcpy(void* to, const void* from, size_t size) {
  return call(__func__, [&] { require_no_capture(), std::memcpy(to, from, size); });
}

/// The Python tests call this, since they cannot read `controls()`.
void* stand_in_last_stream() { return controls().launches.back().stream; }

int cuPointerGetAttribute(const char** value, int which, const char* address) {
  return call(__func__, [&] {
    require(which == 3, kNotFound, "that attribute is not emulated");
    // The Python tests set this, because they cannot register what PyTorch allocates.
    static const bool shares_all =
        std::getenv("STAND_IN_SHARES_ALL_MEMORY") != nullptr;  // NOLINT(concurrency-mt-unsafe)
    if (!shares_all) block_of(address);
    *value = address + controls().mapping_offset;
  });
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming, bugprone-easily-swappable-parameters)

}  // namespace attnc::stand_in
