#include "runtime/cpu/backward/plan.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"
#include "runtime/call/target.h"
#include "runtime/cpu/backward/worker.h"

namespace attnc::runtime {
namespace {

void check_gradient_inputs(const attnc_attention_args& args, const attnc_gradient_args& g) {
  if (args.page_table || is_quantised(args.k.dtype)) {
    unsupported(
        "a paged or quantised cache has no gradient; pass contiguous floating keys and values");
  }
  if (args.index_heads != 0)
    unsupported("indices have no backward pass; pass the same keys as a boolean mask");
  require(is_present(args.lse),
          "the backward pass needs lse; ask the forward pass for it, and pass it with out");
  check_input(g.d_out, "d_out", args.out.dtype, shape_of(args.out));
  if (is_present(g.d_lse)) check_input(g.d_lse, "d_lse", ATTNC_F32, shape_of(args.lse));
  if (args.mask_slopes && is_present(g.d_mask))
    unsupported("a mask with mask_slopes has no gradient; multiply it by them first");
  require(!g.d_sinks || args.sinks, "d_sinks is given, but there are no sinks");
  require(!is_present(g.d_mask) || is_float(args.mask.dtype),
          "d_mask is given, but the mask is {}; only an additive one has a gradient",
          type_name(args.mask.dtype));
}

void check_gradient_outputs(const attnc_attention_args& args, const attnc_gradient_args& g) {
  using Named = std::pair<const attnc_tensor*, std::string_view>;
  const auto all = std::to_array<Named>({{&g.d_q, "d_q"},
                                         {&g.d_k, "d_k"},
                                         {&g.d_v, "d_v"},
                                         {&g.d_mask, "d_mask"},
                                         {&args.q, "q"},
                                         {&args.k, "k"},
                                         {&args.v, "v"},
                                         {&args.mask, "mask"},
                                         {&args.out, "out"},
                                         {&args.lse, "lse"},
                                         {&g.d_out, "d_out"},
                                         {&g.d_lse, "d_lse"}});
  constexpr size_t kOutputs = 4;  // each followed, that far on, by what it is the gradient of
  for (size_t n = 0; n < kOutputs; ++n) {
    const auto [gradient, name] = all.at(n);
    if (!is_present(*gradient)) continue;
    const attnc_tensor& of = *all.at(n + kOutputs).first;
    check_output(*gradient, name, gradient == &g.d_mask ? ATTNC_F32 : of.dtype, shape_of(of));
    check_data(*gradient, name);
    for (const auto& [other, other_name] : all) {
      require(
          other == gradient || is_empty(of) || is_empty(*other) || other->data != gradient->data,
          "{} is the same memory as {}", name, other_name);
    }
  }
}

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
  check_gradient_inputs(problem.args, gradients);
  check_gradient_outputs(problem.args, gradients);
  problem.check_contents(*selection_.backend.library);
  require_workspace(workspace, size, workspace_size(problem, gradients));
  run(problem, gradients, workspace);
}

void BackwardPlan::run(const Problem& problem, const attnc_gradient_args& gradients,
                       void* workspace) const {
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
  const BackwardWorker::Job job = {problem, gradients, scratch.d_sinks, d_params};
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
}

}  // namespace attnc::runtime
