#include "tools/measure/gpu.h"

#include <fmt/format.h>

#include <cstring>
#include <sstream>

#include "compiler/base/process.h"
#include "runtime/base/error.h"
#include "runtime/cuda/device.h"
#include "tools/formats/array.h"

namespace attnc::tools {
namespace {

namespace cuda = runtime::cuda;

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  check(runtime::guarded([&] { cuda::Entry<Arguments...>{name}(arguments...); }));
}

void* allocate(size_t size) {
  void* memory = nullptr;
  call_driver("cuMemAllocAsync", &memory, size, nullptr);
  return memory;
}

template <class T>
T* upload(T* host, size_t size) {
  if (!host) return nullptr;
  void* const copy = allocate(size);
  call_driver("cuMemcpy", copy, host, size);
  return static_cast<T*>(copy);
}

size_t bytes_of(const attnc_tensor& t) {
  return t.data ? t.shape[0] * t.strides[0] * size_of(t.dtype) : 0;
}

}  // namespace

std::vector<GpuFacts> probe_gpus() {
  std::istringstream lines(compiler::Child([] {
                             std::string text;
                             check(runtime::guarded([&] {
                               for (const cuda::Gpu& gpu : cuda::all_gpus())
                                 text += fmt::format("{} {}\n", gpu.capability, gpu.name());
                             }));
                             return text;
                           }).wait());
  std::vector<GpuFacts> gpus;
  for (GpuFacts gpu; std::getline(lines >> gpu.capability >> std::ws, gpu.name);)
    gpus.push_back(gpu);
  if (gpus.empty()) throw std::runtime_error("NVIDIA's driver finds no GPU");
  return gpus;
}

GpuProblem::GpuProblem(const AttentionArgs& host, const attnc_library& library, int64_t caches)
    : args_(host), params_(library) {
  check(runtime::guarded([] { cuda::enter_gpu(0); }));
  for (attnc_tensor* t : {&args_.q, &args_.out}) t->data = upload(t->data, bytes_of(*t));
  for (attnc_tensor* t : {&args_.k, &args_.v, &args_.k_scales, &args_.v_scales})
    t->data = upload(t->data, caches * bytes_of(*t));
  const size_t list = host.q.shape[0] * sizeof(int32_t);
  args_.kv_lengths = upload(host.kv_lengths, list);
  args_.page_table = upload(host.page_table, list * host.pages_per_sequence);

  for (const abi::Param& param : params_.params()) {
    if (param.rank == 0) {
      int32_t bits = 0;
      std::memcpy(&bits, static_cast<const char*>(host.params) + param.offset, sizeof(bits));
      params_.set(param, bits);
      continue;
    }
    abi::Param::Array array = runtime::array_in(host.params, param);
    array.data = upload(array.data, sizeof(int32_t) * runtime::elements_in(array));
    params_.set(param, array);
  }
  params_.attach(args_);
}

void GpuProblem::run(const Plan& plan, const AttentionArgs& args) {
  if (const size_t size = attnc_plan_workspace_size(plan.get()); size > workspace_size_) {
    workspace_ = allocate(size);
    workspace_size_ = size;
  }
  check(attnc_plan_run(plan.get(), &args, workspace_, workspace_size_));
  call_driver("cuCtxSynchronize");
}

void GpuProblem::fetch_output(const attnc_tensor& host) const {
  call_driver("cuMemcpy", host.data, args_.out.data, bytes_of(host));
}

}  // namespace attnc::tools
