// The C entry points of attention.
#include <attnc/attnc.h>

#include <string>

#include "runtime/arena.h"
#include "runtime/error.h"
#include "runtime/plan.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

struct attnc_plan {
  Plan plan;
  std::string description = plan.selection().describe();
};

attnc_status attnc_attention(const attnc_attention_args* args, const attnc_options* options) {
  return guarded([&] {
    const Backend backend(options);
    const Problem problem(checked_struct(args, "args"));
    const Plan plan(backend, problem);
    problem.check_contents(*backend.library);
    plan.run(problem, allocate(plan.workspace_size()).get());
  });
}

attnc_status attnc_plan_create(const attnc_attention_args* largest, const attnc_options* options,
                               attnc_plan** plan) {
  return guarded([&] {
    attnc_plan*& result = non_null(plan, "plan");
    result = new attnc_plan{Plan(Backend(options), Problem(checked_struct(largest, "args")))};
  });
}

void attnc_plan_destroy(attnc_plan* plan) { delete plan; }

size_t attnc_plan_workspace_size(const attnc_plan* plan) {
  return plan ? plan->plan.workspace_size() : 0;
}

const char* attnc_plan_describe(const attnc_plan* plan) {
  return plan ? plan->description.c_str() : "";
}

attnc_status attnc_plan_run(const attnc_plan* handle, const attnc_attention_args* args,
                            void* workspace, size_t workspace_size) {
  return guarded([&] {
    const Plan& plan = non_null(handle, "plan").plan;
    const Problem problem(checked_struct(args, "args"));
    plan.check_covers(problem);
    problem.check_contents(*plan.selection().backend.library);
    require_workspace(workspace, workspace_size, plan.workspace_size());
    plan.run(problem, workspace);
  });
}
