#include "runtime/bindings/ggml/runner.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "runtime/bindings/ggml/threads.h"

namespace attnc::ggml {

Runner::Runner(Permissions permissions) : permissions_(std::move(permissions)) {}

const Plan& Runner::run(const ggml_tensor& node, int32_t threads) {
  threads_ = threads;
  AttentionArgs args = arguments_.of(node);
  args.tolerance = permissions_.tolerance;
  const Plan& plan = plan_for(args);
  plan.run(args, workspace_);
  return plan;
}

// A context grows token by token, so a plan that is too small is replaced by one with room to
// spare.
const Plan& Runner::plan_for(const AttentionArgs& args) {
  Entry& entry = plans_[{threads_, args.k.dtype, args.v.dtype, args.q.shape[1], args.k.shape[1],
                         args.k.shape[3], args.v.shape[3]}];
  std::array room = {args.q.shape[0], args.q.shape[2],
                     args.page_table ? args.pages_per_sequence : args.k.shape[2]};
  if (entry.plan && std::ranges::equal(room, entry.room, std::less_equal())) return *entry.plan;
  std::ranges::transform(room, entry.room, room.begin(), [](int64_t needed, int64_t had) {
    return std::max(static_cast<int64_t>(std::bit_ceil<uint64_t>(needed)), had);
  });

  const auto shaped_as = [&](const attnc_tensor& t, int64_t length) {
    return attnc_bhsd(nullptr, t.dtype, room[0], t.shape[1], length, t.shape[3]);
  };
  AttentionArgs largest;
  largest.q = shaped_as(args.q, room[1]);
  largest.out = shaped_as(args.out, room[1]);
  largest.k = shaped_as(args.k, room[2]);
  largest.v = shaped_as(args.v, room[2]);
  largest.tolerance = args.tolerance;
  Options options = permissions_.options();
  options.threads = threads_;
  options.executor = executor_on(threads_);
  Plan plan(largest, options);
  workspace_.resize(std::max(workspace_.size(), plan.workspace_size()));
  entry.room = room;
  return entry.plan.emplace(std::move(plan));
}

}  // namespace attnc::ggml
