// What kernels.py calls through ctypes, so that the timings work with any Python and any library.
#include <array>
#include <attnc/attnc.hpp>
#include <cstdio>

#include "runtime/base/error.h"
#include "runtime/cuda/device.h"

namespace {

using attnc::runtime::guarded;

struct Timed {
  attnc::AttentionArgs args;
  attnc_plan* plan = nullptr;
};

}  // namespace

// Those that can fail return an attnc_status, and attnc_last_error says why.
#pragma GCC visibility push(default)
extern "C" {

int timed_enter_gpu(char* name, size_t size, int* capability) {
  return guarded([&] {
    attnc::runtime::cuda::enter_gpu(0);
    const attnc::runtime::cuda::Gpu gpu = attnc::runtime::cuda::all_gpus().front();
    std::snprintf(name, size, "%s", gpu.name().c_str());
    *capability = gpu.capability;
  });
}

/// Of dense f16 q, k, v and out. A null library is the stock one. `*made` is never freed.
int timed_plan(const attnc_library* library, const char* target, const std::array<void*, 4>& data,
               const std::array<int64_t, 7>& shape, Timed** made, size_t* workspace_size) {
  const auto [batch, heads, kv_heads, queries, keys, dim, causal] = shape;
  Timed& timed = *(*made = new Timed);
  timed.args.q = attnc_bhsd(data[0], ATTNC_F16, batch, heads, queries, dim);
  timed.args.k = attnc_bhsd(data[1], ATTNC_F16, batch, kv_heads, keys, dim);
  timed.args.v = attnc_bhsd(data[2], ATTNC_F16, batch, kv_heads, keys, dim);
  timed.args.out = attnc_bhsd(data[3], ATTNC_F16, batch, heads, queries, dim);
  timed.args.causal = static_cast<int>(causal);
  attnc::Options options;
  options.library = library;
  options.target = target;
  const attnc_status status = attnc_plan_create(&timed.args, &options, &timed.plan);
  *workspace_size = attnc_plan_workspace_size(timed.plan);
  return status;
}

int timed_run(const Timed* timed, void* workspace, size_t size) {
  return attnc_plan_run(timed->plan, &timed->args, workspace, size);
}

}  // extern "C"
#pragma GCC visibility pop
