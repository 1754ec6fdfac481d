// The C entry points of attention.
#include <attnc/attnc.h>

#include <string>
#include <variant>

#include "runtime/base/arena.h"
#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/call/target.h"
#include "runtime/cpu/backward/plan.h"
#include "runtime/cpu/forward/plan.h"
#include "runtime/cuda/backward.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

struct attnc_plan {
  std::variant<Plan, cuda::Plan> plan;
  std::string description = std::visit([](const auto& p) { return p.describe(); }, plan);

  /// Returns what `use` makes of the backward plan of either kind.
  template <class Use>
  auto backward(Use use) const {
    const Plan* const on_cpu = std::get_if<Plan>(&plan);
    return on_cpu ? use(BackwardPlan(*on_cpu))
                  : use(cuda::BackwardPlan(std::get<cuda::Plan>(plan)));
  }
};

attnc_status attnc_attention(const attnc_attention_args* args, const attnc_options* options) {
  return guarded([&] {
    const Problem problem(checked_struct(args, "args"));
    if (wants_cuda(options)) {
      cuda::Plan(cuda::Device(checked_options(options)), problem.signature, problem.extents)
          .run_once(problem);
      return;
    }
    const Plan plan(Backend(options), problem);
    plan.check_and_run(problem, allocate(plan.workspace_size()).get(), plan.workspace_size());
  });
}

attnc_status attnc_plan_create(const attnc_attention_args* largest, const attnc_options* options,
                               attnc_plan** plan) {
  return guarded([&] {
    attnc_plan*& result = non_null(plan, "plan");
    const Problem problem(checked_struct(largest, "args"));
    result = wants_cuda(options) ? new attnc_plan{cuda::Plan(cuda::Device(checked_options(options)),
                                                             problem.signature, problem.extents)}
                                 : new attnc_plan{Plan(Backend(options), problem)};
  });
}

void attnc_plan_destroy(attnc_plan* plan) { delete plan; }

size_t attnc_plan_workspace_size(const attnc_plan* plan) {
  return plan ? std::visit([](const auto& p) { return p.workspace_size(); }, plan->plan) : 0;
}

const char* attnc_plan_describe(const attnc_plan* plan) {
  return plan ? plan->description.c_str() : "";
}

attnc_status attnc_plan_run(const attnc_plan* handle, const attnc_attention_args* args,
                            void* workspace, size_t workspace_size) {
  return guarded([&] {
    const attnc_plan& plan = non_null(handle, "plan");
    const Problem problem(checked_struct(args, "args"));
    std::visit([&](const auto& p) { p.check_and_run(problem, workspace, workspace_size); },
               plan.plan);
  });
}

attnc_status attnc_attention_backward(const attnc_attention_args* args,
                                      const attnc_gradient_args* gradients,
                                      const attnc_options* options) {
  return guarded([&] {
    const Problem problem(checked_struct(args, "args"));
    const attnc_gradient_args wanted = checked_struct(gradients, "gradients");
    if (wants_cuda(options)) {
      const cuda::Plan forward(cuda::Device(checked_options(options)), problem.signature,
                               problem.extents);
      cuda::BackwardPlan(forward).run_once(problem, wanted);
      return;
    }
    const BackwardPlan plan(Plan(Backend(options), problem));
    const size_t size = plan.workspace_size(problem, wanted);
    plan.check_and_run(problem, wanted, allocate(size).get(), size);
  });
}

attnc_status attnc_plan_gradients_workspace_size(const attnc_plan* plan,
                                                 const attnc_attention_args* args,
                                                 const attnc_gradient_args* gradients,
                                                 size_t* size) {
  return guarded([&] {
    non_null(size, "size") = non_null(plan, "plan").backward([&](const auto& p) {
      return p.workspace_size(Problem(checked_struct(args, "args")),
                              checked_struct(gradients, "gradients"));
    });
  });
}

attnc_status attnc_plan_run_backward(const attnc_plan* plan, const attnc_attention_args* args,
                                     const attnc_gradient_args* gradients, void* workspace,
                                     size_t workspace_size) {
  return guarded([&] {
    non_null(plan, "plan").backward([&](const auto& p) {
      p.check_and_run(Problem(checked_struct(args, "args")), checked_struct(gradients, "gradients"),
                      workspace, workspace_size);
    });
  });
}
