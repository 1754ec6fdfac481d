#include "runtime/cpu/forward/plan.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/cpu/forward/task_list.h"
#include "runtime/cpu/forward/worker.h"

namespace attnc::runtime {
namespace {

/// The keys of a task's first fold.
Item start_of(const Problem& problem, const Task& task) {
  return {task.sequence, task.heads, task.rows,
          Splits(problem, task.sequence)[std::max<int64_t>(task.split, 0)]};
}

void run_task(const Problem& problem, const abi::TargetKernels& kernels, const Task& task,
              const Task& next, Worker& worker) {
  worker.rows.assign(problem, task.sequence, task.heads, task.rows);
  worker.begin(*task.products);
  const Splits splits(problem, task.sequence);
  const auto fold = [&](int64_t split, const Partial& into) {
    worker.reset(into, split == 0);
    const bool last = task.split >= 0 || split + 1 == splits.count();
    worker.fold(splits[split], into,
                last ? start_of(problem, next)
                     : Item{task.sequence, task.heads, task.rows, splits[split + 1]});
  };

  // Either way the splits merge from left to right, so either way gives the same bits.
  const bool spread = task.split >= 0;
  if (spread) {
    fold(task.split, task.rendezvous.slot(task.split));
    if (task.rendezvous.arrive() < splits.count()) return;
  }
  const Partial total = spread ? task.rendezvous.slot(0) : worker.total;
  if (!spread) fold(0, total);
  for (int64_t split = 1; split < splits.count(); ++split) {
    if (!spread) fold(split, worker.part);
    total.merge(kernels, spread ? task.rendezvous.slot(split) : worker.part, task.rows.size());
  }
  worker.finish(total);
}

}  // namespace

struct Plan::Scratch {
  Scratch(Arena& arena, const Plan& plan)
      : division(arena, plan.selection_, plan.largest_, plan.workers_.threads),
        workers(arena.take<std::byte>(plan.workers_.threads,
                                      static_cast<int64_t>(plan.worker_size_))) {}

  Division division;
  std::byte* workers;
};

Plan::Plan(const Selection& selection, const Extents& largest, const Workers& workers)
    : selection_(selection),
      largest_(largest),
      workers_(workers),
      max_rows_(std::min(largest.q_length * largest.group(),
                         selection.largest(&abi::Blocking::item_rows))),
      worker_size_(size_of<Worker>(selection_, max_rows_)),
      workspace_size_(size_of<Scratch>(*this)) {}

Plan::Plan(const Backend& backend, const Problem& largest)
    : Plan({backend, largest.signature}, largest.extents, backend.workers) {
  require_type(*backend.library, largest.signature.query_type);
}

void Plan::check_and_run(const Problem& problem, void* workspace, size_t size) const {
  problem.check_within(selection_.signature, largest_);
  refuse_stream(problem.args.stream);
  problem.check_contents(*selection_.backend.library);
  require_workspace(workspace, size, workspace_size_);
  run(problem, workspace);
}

void Plan::run(const Problem& problem, void* workspace) const {
  Arena arena(workspace);
  Scratch scratch(arena, *this);
  const Workers workers = scratch.division.divide(problem, workers_);
  workers.share(scratch.division.task_count(), [&](int64_t thread, Workers::Queue& queue) {
    Arena own(scratch.workers + (thread * worker_size_));
    Worker worker(own, selection_, max_rows_, &problem);
    queue.drain([&](int64_t index) {
      const Division& division = scratch.division;
      run_task(problem, *selection_.backend.kernels, division.task(problem, index),
               division.task(problem, queue.likely_after(index)), worker);
    });
  });
}

}  // namespace attnc::runtime
