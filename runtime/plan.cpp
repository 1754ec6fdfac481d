#include "runtime/plan.h"

#include <algorithm>

#include "runtime/division.h"
#include "runtime/error.h"
#include "runtime/worker.h"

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
  backend.require_type(largest.signature.query_type);
}

void Plan::check_covers(const Problem& problem) const {
  const auto& [query_type, cache_type, dim, value_dim] = selection_.signature;
  const Signature& given = problem.signature;
  require(given == selection_.signature,
          "the plan is for {} queries, {} keys and dimensions {} and {}, but the call has {}, {}, "
          "{} and {}; make another plan",
          type_name(query_type), type_name(cache_type), dim, value_dim, type_name(given.query_type),
          type_name(given.cache_type), given.dim, given.value_dim);
  const Extents& e = problem.extents;
  require(
      e.heads == largest_.heads && e.kv_heads == largest_.kv_heads,
      "the plan is for {} heads and {} key heads, but the call has {} and {}; make another plan",
      largest_.heads, largest_.kv_heads, e.heads, e.kv_heads);
  require(e.sequences <= largest_.sequences && e.q_length <= largest_.q_length &&
              e.kv_length <= largest_.kv_length,
          "the plan is for at most {} sequences, {} queries and {} keys, but the call has {}, {} "
          "and {}; plan for the largest",
          largest_.sequences, largest_.q_length, largest_.kv_length, e.sequences, e.q_length,
          e.kv_length);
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
