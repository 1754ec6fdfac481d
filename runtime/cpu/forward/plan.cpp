#include "runtime/cpu/forward/plan.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/call/indices.h"
#include "runtime/call/target.h"
#include "runtime/cpu/forward/task_list.h"
#include "runtime/cpu/forward/worker.h"

namespace attnc::runtime {
namespace {

/// The keys of a task's first fold.
Item start_of(const Problem& problem, const Task& task) {
  return {task.sequence, task.heads, task.rows,
          Splits(problem, task.sequence)[std::max<int64_t>(task.split, 0)]};
}

/// All of a task that is a run worth prefetching, or else nothing.
Item run_of(const Problem& problem, const Task& task) {
  const int64_t heads = task.run > 1 && task.is_far ? task.run * task.heads.size() : 0;
  return {task.sequence,
          {task.heads.begin, task.heads.begin + heads},
          task.rows,
          problem.band(task.sequence)};
}

void run_task(const Problem& problem, const abi::TargetKernels& kernels, const Task& task,
              const Task& next, ForwardWorker& worker) {
  worker.rows.assign(problem, task.sequence, task.heads, task.rows);
  worker.begin(*task.products);
  if (task.run > 1) {
    worker.take_run(task.run, run_of(problem, next));
    return;
  }
  const Splits splits(problem, task.sequence);
  const auto fold = [&](int64_t split, const Partial& into) {
    const bool last = task.split >= 0 || split + 1 == splits.count();
    worker.fold(splits[split], into, split == 0,
                last ? start_of(problem, next)
                     : Item{task.sequence, task.heads, task.rows, splits[split + 1]});
  };

  // Either way the splits merge from left to right, so either way gives the same bits.
  const bool spread = task.split >= 0;
  if (spread) {
    fold(task.split, task.split_results.slot(task.split));
    if (task.split_results.arrive() < splits.count()) return;
  }
  const Partial total = spread ? task.split_results.slot(0) : worker.total;
  if (!spread) fold(0, total);
  for (int64_t split = 1; split < splits.count(); ++split) {
    if (!spread) fold(split, worker.part);
    total.merge(kernels, spread ? task.split_results.slot(split) : worker.part, task.rows.size());
  }
  worker.finish(total);
}

}  // namespace

struct Plan::Scratch {
  Scratch(Arena& arena, const Plan& plan)
      : indices(arena, plan.largest_.index_count),
        mask(arena, plan.largest_),
        tasks(arena, plan.selection_, plan.largest_, plan.executor_.threads),
        per_thread(arena.take<std::byte>(plan.executor_.threads,
                                         static_cast<int64_t>(plan.worker_size_))) {}

  IndexChecker indices;
  MaskSummary mask;
  TaskList tasks;
  std::byte* per_thread;
};

Plan::Plan(const Selection& selection, const Extents& largest, const Executor& executor)
    : selection_(selection),
      largest_(largest),
      executor_(executor),
      max_rows_(TaskList::max_rows(selection, largest)),
      worker_size_(size_of<ForwardWorker>(selection_, max_rows_)),
      workspace_size_(size_of<Scratch>(*this)) {}

Plan::Plan(const Backend& backend, const Problem& largest)
    : Plan({backend, largest.signature}, largest.extents, backend.executor) {
  require_type(*backend.library, largest.signature.query_type);
}

void Plan::check_and_run(const Problem& problem, void* workspace, size_t size) const {
  problem.check_within(selection_.signature, largest_);
  refuse_stream(problem.args.stream);
  problem.check_contents(*selection_.backend.library);
  require_workspace(workspace, size, workspace_size_);
  if (problem.has_indices()) {
    Arena arena(workspace);
    Scratch(arena, *this).indices.check(problem);
  }
  run(problem, workspace);
}

void Plan::run(const Problem& problem, void* workspace) const {
  Arena arena(workspace);
  Scratch scratch(arena, *this);
  const Executor executor = scratch.tasks.divide(problem, executor_);
  const MaskSummary* const summary = scratch.mask.start(problem) ? &scratch.mask : nullptr;
  executor.share(scratch.tasks.task_count(), [&](int64_t thread, Executor::Queue& queue) {
    Arena own(scratch.per_thread + (thread * worker_size_));
    ForwardWorker worker(own, selection_, max_rows_, &problem);
    worker.use(summary);
    queue.drain([&](int64_t index) {
      const TaskList& tasks = scratch.tasks;
      run_task(problem, *selection_.backend.kernels, tasks.task(problem, index),
               tasks.task(problem, queue.likely_after(index)), worker);
    });
  });
}

}  // namespace attnc::runtime
