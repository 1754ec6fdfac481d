#include "runtime/cpu/inspect/statistics.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"
#include "runtime/cpu/forward/worker.h"

namespace attnc::runtime {
namespace {

class Gatherer {
 public:
  Gatherer(Arena& arena, const Selection& selection, int64_t rows, const Problem* problem = nullptr)
      : selection_(selection),
        problem_(problem),
        worker_(arena, selection, rows, problem),
        entropy_(arena.take<float>(rows)),
        distance_(arena.take<float>(rows)) {}

  void gather(const Sequence& s, int64_t head, Range queries, const attnc_statistics_args& wanted) {
    const int64_t name = problem_->name_of(head);
    const int64_t count = is_present(wanted.key_weights) ? wanted.key_weights.shape[kColumn] : 0;
    const auto slot = [&](const attnc_tensor& t, int64_t r) {
      return &scalar_of(t, s.q_batch, name, s.q_start + queries.begin + r);
    };
    const int64_t first_row =
        (s.q_batch * problem_->args.q.shape[kRow]) + s.q_start + queries.begin;
    for (int64_t r = 0; r < queries.size(); ++r) {
      entropy_[r] = distance_[r] = 0;
      if (count > 0) std::fill_n(slot(wanted.key_weights, r), count, 0.0f);
    }

    worker_.rows.assign(*problem_, s, {head, head + 1}, queries);
    worker_.begin(*selection_.prefill);
    worker_.sweep_weights([&](const Tile& tile, const float* weights) {
      if (is_present(wanted.entropy) || is_present(wanted.distance)) summarise(tile, weights);
      for (int64_t r = tile.rows.begin; r < tile.rows.end; ++r, weights += abi::kScoreStride) {
        const float total = worker_.total.sum[r];
        for (int64_t n = 0; n < count; ++n) {
          const int64_t key = wanted.keys[((first_row + r) * count) + n];
          if (key >= tile.keys.begin && key < tile.keys.end && total != 0)
            slot(wanted.key_weights, r)[n] = weights[key - tile.keys.begin] / total;
        }
      }
    });
    for (int64_t r = 0; r < queries.size(); ++r) {
      if (is_present(wanted.entropy)) *slot(wanted.entropy, r) = entropy_[r];
      if (is_present(wanted.distance)) *slot(wanted.distance, r) = distance_[r];
    }
  }

 private:
  void summarise(const Tile& tile, const float* weights) const {
    const abi::TargetKernels& kernels = *selection_.backend.kernels;
    const int64_t first = tile.rows.begin;
    call(kernels.summarise, {.weights = weights,
                             .totals = worker_.total.sum + first,
                             .positions = worker_.rows.positions + first,
                             .entropy = entropy_ + first,
                             .distance = distance_ + first,
                             .rows = i32(tile.rows.size()),
                             .vectors = i32(ceil_div(tile.keys.size(), kernels.lanes)),
                             .first_key = i32(tile.keys.begin)});
  }

  const Selection& selection_;
  const Problem* problem_;
  ForwardWorker worker_;
  float *entropy_, *distance_;
};

}  // namespace

void check_statistics(const attnc_statistics_args& wanted, const attnc_tensor& shape) {
  const auto check = [&](const attnc_tensor& t, std::string_view name, int64_t columns) {
    if (!is_present(t)) return;
    check_output(t, name, ATTNC_F32, shape_like(shape, columns));
    check_data(t, name);
  };
  check(wanted.entropy, "entropy", 1);
  check(wanted.distance, "distance", 1);
  check(wanted.key_weights, "key_weights", wanted.key_weights.shape[kColumn]);
  require(
      is_present(wanted.key_weights) ? wanted.keys || is_empty(wanted.key_weights) : !wanted.keys,
      "keys and key_weights go together, but only one is given");
}

void fill_with_nan(const attnc_statistics_args& wanted) {
  for (const attnc_tensor& t : {wanted.entropy, wanted.distance, wanted.key_weights}) {
    if (!is_present(t) || is_empty(t)) continue;
    for (int64_t n = 0; n < t.shape[kBatch] * t.shape[kHead]; ++n) {
      for (int64_t i = 0; i < t.shape[kRow]; ++i)
        std::fill_n(&scalar_of(t, n / t.shape[kHead], n % t.shape[kHead], i), t.shape[kColumn],
                    NAN);
    }
  }
}

StatisticsPlan::StatisticsPlan(const Selection& kernels, const Executor& executor,
                               const Problem& problem)
    : selection_(kernels.in(Arithmetic::f32)),
      executor_(executor),
      rows_(selection_.prefill->blocking.item_rows),
      each_(size_of<Gatherer>(selection_, rows_)),
      workspace_(allocate(executor.threads * each_)) {
  for (int64_t b = 0; b < problem.extents.sequences; ++b) {
    Range{0, problem.sequence(b).q_length}.for_pieces(
        rows_, [&](Range piece) { pieces_.emplace_back(b, piece); });
  }
}

void StatisticsPlan::run(const Problem& problem, const attnc_statistics_args& wanted) const {
  const int64_t heads = problem.extents.heads;
  executor_.share(std::ssize(pieces_) * heads, [&](int64_t thread, Executor::Queue& queue) {
    Arena arena(workspace_.get() + (thread * each_));
    Gatherer gatherer(arena, selection_, rows_, &problem);
    queue.drain([&](int64_t task) {
      const auto [b, queries] = pieces_.rbegin()[task / heads];  // Causal rows are longest last.
      gatherer.gather(problem.sequence(b), task % heads, queries, wanted);
    });
  });
}

}  // namespace attnc::runtime
