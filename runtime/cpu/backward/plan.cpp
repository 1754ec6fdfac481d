#include "runtime/cpu/backward/plan.h"

#include <algorithm>
#include <atomic>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"
#include "runtime/call/results.h"
#include "runtime/call/target.h"
#include "runtime/cpu/backward/worker.h"

namespace attnc::runtime {
namespace {

/// What no item writes: the rows outside a ragged batch, and the start of the mask's sums.
void zero_the_rest(const Problem& problem, const attnc_gradient_args& g) {
  const auto zero_outside = [&](const attnc_tensor& t, Range kept) {
    for (int64_t n = 0; is_present(t) && !is_empty(t) && n < t.shape[kBatch] * t.shape[kHead];
         ++n) {
      zero_rows(t, n / t.shape[kHead], n % t.shape[kHead], {0, kept.begin});
      zero_rows(t, n / t.shape[kHead], n % t.shape[kHead], {kept.end, t.shape[kRow]});
    }
  };
  const int64_t last = problem.extents.sequences;
  if (const int32_t* starts = problem.args.q_starts) zero_outside(g.d_q, {starts[0], starts[last]});
  if (const int32_t* starts = problem.args.kv_starts) {
    zero_outside(g.d_k, {starts[0], starts[last]});
    zero_outside(g.d_v, {starts[0], starts[last]});
  }
  zero_outside(g.d_mask, {});
}

}  // namespace

struct BackwardPlan::Scratch {
  Scratch(Arena& arena, const BackwardPlan& plan)
      : relay(arena, plan.selection_, plan.largest_, plan.executor_.threads),
        d_sinks(arena.take<double>(plan.largest_.sequences, plan.largest_.heads)),
        per_thread(arena.take<std::byte>(plan.executor_.threads,
                                         static_cast<int64_t>(plan.worker_size_))) {}

  Relay relay;
  double* d_sinks;
  std::byte* per_thread;
};

BackwardPlan::BackwardPlan(const Plan& forward)
    : selection_(forward.selection().for_backward()),
      largest_(forward.largest()),
      executor_(forward.executor()),
      max_rows_(std::min(largest_.q_length * largest_.group(),
                         selection_.largest(&abi::Blocking::item_rows))),
      worker_size_(size_of<BackwardWorker>(selection_, max_rows_, largest_.kv_length)),
      workspace_size_(size_of<Scratch>(*this)) {}

size_t BackwardPlan::workspace_size(const Problem& problem,
                                    const attnc_gradient_args& gradients) const {
  return workspace_size_ +
         size_of<ParamGradients>(*selection_.backend.library, problem, gradients) - kCacheLine;
}

void BackwardPlan::check_and_run(const Problem& problem, const attnc_gradient_args& gradients,
                                 void* workspace, size_t size) const {
  problem.check_within(selection_.signature, largest_);
  refuse_stream(problem.args.stream);
  check_gradients(problem.args, gradients);
  problem.check_contents(*selection_.backend.library);
  require_workspace(workspace, size, workspace_size(problem, gradients));
  // Keys' sums cannot take an item back, so the whole call is done again.
  if (!run(problem, gradients, workspace, false)) run(problem, gradients, workspace, true);
}

bool BackwardPlan::run(const Problem& problem, const attnc_gradient_args& gradients,
                       void* workspace, bool careful) const {
  const Extents& e = problem.extents;
  const attnc_tensor& d_mask = gradients.d_mask;
  Arena arena(workspace);
  Scratch scratch(arena, *this);
  ParamGradients d_params(arena, *selection_.backend.library, problem, gradients);
  d_params.clear();
  zero_the_rest(problem, gradients);
  std::fill_n(scratch.d_sinks, e.sequences * e.heads, 0.0);

  const auto is_shared = [&](Axis a) { return is_present(d_mask) && d_mask.shape[a] == 1; };
  const Executor executor =
      scratch.relay.start(problem, {is_shared(kBatch), is_shared(kHead)}, executor_);
  std::atomic<bool> spoilt = false;
  const BackwardWorker::Job job = {problem, gradients, scratch.d_sinks, d_params, careful, spoilt};
  executor.share(executor.threads, [&](int64_t thread, Executor::Queue& queue) {
    Arena own(scratch.per_thread + (thread * worker_size_));
    BackwardWorker worker(own, selection_, max_rows_, largest_.kv_length, &job);
    // A thread stops only between legs, since others may be waiting for the leg that it has
    // claimed.
    while (!queue.should_stop()) {
      const auto leg = scratch.relay.claim(thread);
      if (!leg) break;
      worker.run(*leg);
      scratch.relay.finish(*leg);
    }
  });

  d_params.write();
  for (int64_t h = 0; gradients.d_sinks && h < e.heads; ++h) {
    double total = 0;
    for (int64_t b = 0; b < e.sequences; ++b) total += scratch.d_sinks[(b * e.heads) + h];
    gradients.d_sinks[h] = static_cast<float>(total);
  }
  return !spoilt;
}

}  // namespace attnc::runtime
