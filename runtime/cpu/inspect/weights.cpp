#include "runtime/cpu/inspect/weights.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/cpu/forward/worker.h"

namespace attnc::runtime {
namespace {

std::vector<int32_t> chosen(const int32_t* list, int64_t count, int64_t limit,
                            std::string_view name) {
  require(list || count == limit, "weights has {0} {1}, but there are {2}; list the {1} to choose",
          count, name, limit);
  std::vector<int32_t> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (list) std::copy_n(list, count, items.begin());
  for (const int32_t item : items) {
    require(item >= 0 && item < limit, "{0} lists {1}, but there are {2} {0}", name, item, limit);
  }
  return items;
}

/// Cuts the list into ascending runs, as a work item needs its rows.
std::vector<Range> ascending_runs(const std::vector<int32_t>& rows, int64_t longest) {
  std::vector<Range> runs;
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    if (r == 0 || rows[r] < rows[r - 1] || runs.back().size() == longest) runs.push_back({r, r});
    ++runs.back().end;
  }
  return runs;
}

struct WeightsWorker {
  WeightsWorker(Arena& arena, const Selection& selection, int64_t rows,
                const Problem* problem = nullptr)
      : worker(arena, selection, rows, problem), out(arena.take<const void*>(rows)) {}

  ForwardWorker worker;
  const void** out;
};

}  // namespace

void attention_weights(const Backend& backend, const Problem& problem,
                       const attnc_weights_args& wanted) {
  const Extents& extents = problem.extents;
  const attnc_tensor& weights = wanted.weights;
  require(!problem.args.q_starts,
          "attention weights take no q_starts; pass one sequence at a time");
  const Selection selection = checked_selection(backend, problem).in(Arithmetic::f32);
  check_output(weights, "weights", weights.dtype == ATTNC_F32 ? ATTNC_F32 : problem.args.q.dtype,
               {extents.sequences, weights.shape[kHead], weights.shape[kRow], extents.kv_length});
  check_data(weights, "weights");
  const auto heads = chosen(wanted.heads, weights.shape[kHead], extents.heads, "heads");
  const auto rows = chosen(wanted.rows, weights.shape[kRow], extents.q_length, "rows");
  if (is_empty(weights)) return;

  const int64_t max_rows = selection.prefill->blocking.item_rows;
  const std::vector<Range> runs = ascending_runs(rows, max_rows);
  const size_t worker_size = size_of<WeightsWorker>(selection, max_rows);
  const Buffer workspace = allocate(backend.executor.threads * worker_size);
  const int64_t tasks = extents.sequences * std::ssize(heads) * std::ssize(runs);
  backend.executor.share(tasks, [&](int64_t thread, Executor::Queue& queue) {
    Arena arena(workspace.get() + (thread * worker_size));
    WeightsWorker own(arena, selection, max_rows, &problem);
    queue.drain([&](int64_t task) {
      const Range run = runs[task % std::ssize(runs)];
      const int64_t head = task / std::ssize(runs) % std::ssize(heads);
      const int64_t b = task / std::ssize(runs) / std::ssize(heads);
      for (int64_t r = 0; r < run.size(); ++r) {
        own.out[r] = std::memset(row_of(weights, b, head, run.begin + r), 0,
                                 extents.kv_length * element_size(weights.dtype));
      }
      own.worker.rows.assign(problem, problem.sequence(b), heads[head], &rows[run.begin],
                             run.size());
      own.worker.begin(*selection.prefill);
      own.worker.write_weights(own.out, weights.dtype);
    });
  });
}

}  // namespace attnc::runtime
