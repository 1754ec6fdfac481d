// The schedules of the running softmax, of omission, of dropout, of the merge and of the epilogue.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"
#include "dsl/algorithm/attention.h"
#include "dsl/algorithm/omission.h"

namespace attnc::compiler::cpu {
namespace {

Func copy_of(const Func& f) {
  const Halide::Var i("i");
  Func copy("copy");
  copy(i) = f(i);
  return copy;
}

/// What the softmax keeps for each row, in either layout of its tile.
struct RunningSoftmax {
  explicit RunningSoftmax(Kernel<abi::SoftmaxArgs>& k)
      : headroom(k.scalar(k.args.headroom)),
        max(k.tile(k.args.max)),
        sum(k.tile(k.args.sum)),
        rescale(k.tile(k.args.rescale)),
        new_max(k.tile(k.args.spare)) {}

  dsl::Attention bind(KernelBuilder& k, Arithmetic arithmetic, const Expr& keys,
                      const Func& logits) const {
    dsl::Attention a({.arithmetic = arithmetic, .keys = keys, .headroom = headroom});
    k.given(a.logits, logits);
    k.given(a.prior.max, max);
    k.given(a.prior.sum, sum);
    return a;
  }

  Expr headroom;
  Memory max, sum, rescale, new_max;
};

}  // namespace

void softmax(Kernel<abi::SoftmaxArgs>& k, Arithmetic arithmetic) {
  const Expr keys = k.scalar(k.args.vectors) * k.lanes();
  const RunningSoftmax in(k);
  const Memory scores = score_tile(k, k.args.scores);

  // Several rows at once hide the latency of the reductions and share their last steps.
  const Expr row_count = k.scalar(k.args.rows);
  for (const Span& rows : cover_few_rows(row_count, rows_at_once(k))) {
    const dsl::Attention a = in.bind(k, arithmetic, keys, scores);
    const auto reduce_rows = [&](const Func& f, const dsl::Reduction& reduction) {
      return reduced_by_rows(f, reduction, rows.step, k.lanes());
    };
    k.compute(reduce_rows(a.result.max, a.block_max), in.new_max, {rows.range()});
    k.compute(vectorized(a.rescale, rows.step), in.rescale, {rows.range()});
    k.compute(vectorized(a.weights, k.lanes(), std::min(rows.step, 4)), scores,
              {{0, keys}, rows.range()});
    k.compute(reduce_rows(a.result.sum, a.block_sum), in.sum, {rows.range()});
    k.compute(vectorized(copy_of(in.new_max), rows.step), in.max, {rows.range()});
  }
}

// Each lane has a row to itself, so the reductions run down the keys.
void short_softmax(Kernel<abi::SoftmaxArgs>& k) {
  const RunningSoftmax in(k);
  const Expr keys = k.scalar(k.args.rows);
  const Memory scores = short_tile(k, k.args.scores);
  for (const Span& vectors : cover(k.scalar(k.args.vectors), 4, {2, 1})) {
    const dsl::Attention a = in.bind(k, Arithmetic::f32, keys, transposed(scores));
    const Halide::Range rows = vectors.range(k.lanes());
    const int width = vectors.step * k.lanes();
    const auto reduce_keys = [&](const Func& f, dsl::Reduction reduction) {
      reduction.total.compute_at(vectorized(f, width), a.i).vectorize(a.i).update().vectorize(a.i);
      return f;
    };
    k.compute(reduce_keys(a.result.max, a.block_max), in.new_max, {rows});
    k.compute(vectorized(a.rescale, k.lanes()), in.rescale, {rows});
    k.compute(vectorized(transposed(a.weights), width).reorder(a.j, a.i), scores,
              {rows, {0, keys}});
    k.given(a.weights, transposed(scores));
    k.compute(reduce_keys(a.result.sum, a.block_sum), in.sum, {rows});
    k.compute(vectorized(copy_of(in.new_max), k.lanes()), in.max, {rows});
  }
}

void rank(Kernel<abi::RankArgs>& k) {
  constexpr int kLimits = abi::RankArgs::kLimits;
  const Expr keys = k.scalar(k.args.vectors) * k.lanes();
  dsl::Omission o(k.scalar(k.args.rows), keys);
  k.given(o.weights, score_tile(k, k.args.weights));
  k.given(o.inverse_budget, k.tile(k.args.inverse_budgets));
  k.given(o.limit, k.tile(k.args.limits));
  o.most.total.compute_at(vectorized(o.rank, k.lanes()), o.j)
      .vectorize(o.j)
      .update()
      .vectorize(o.j);
  k.compute(o.rank, k.tile(k.args.ranks), {{0, keys}});
  k.compute(reduced_by_rows(o.cost, o.below, kLimits, k.lanes()), k.tile(k.args.costs),
            {{0, kLimits}});
}

void drop(Kernel<abi::DropArgs>& k, bool is_short) {
  const dsl::Dropout dropout = {.first_key = k.scalar(k.args.first_key),
                                .threshold = k.scalar(k.args.threshold),
                                .factor = k.scalar(k.args.factor),
                                .stream = k.tile(k.args.streams, {2})};
  const dsl::Attention a({.dropout = dropout});
  const auto tile = is_short ? short_tile : score_tile;
  const auto laid = [&](const Func& f) { return is_short ? transposed(f) : f; };
  k.given(a.weights, laid(tile(k, k.args.weights)));
  k.compute(vectorized(laid(a.kept_weights), k.lanes()), tile(k, k.args.kept),
            whole_tile(k, k.args.rows, k.args.vectors));
}

void merge(Kernel<abi::MergeArgs>& k) {
  const Expr width = k.scalar(k.args.vectors) * k.lanes();
  const Halide::Range rows(0, k.scalar(k.args.rows));
  const Memory max = k.tile(k.args.max);
  const Memory sum = k.tile(k.args.sum);
  const Memory values = k.tile(k.args.values, {width});
  const dsl::Partial both = dsl::merge(
      {max, sum, values},
      {k.tile(k.args.other_max), k.tile(k.args.other_sum), k.tile(k.args.other_values, {width})});
  // The maximum is stored last, because the other two need the old one.
  k.compute(vectorized(both.values, k.lanes()), values, {{0, width}, rows});
  k.compute(both.sum, sum, {rows});
  k.compute(copy_of(both.max), max, {rows});
}

void from_logit(Kernel<abi::RowArgs>& k) {
  const Halide::Var i("i");
  const Expr rows = k.scalar(k.args.rows);
  const Memory max = k.tile(k.args.max);
  const dsl::Epilogue row(dsl::kLowest, 0.0f, max.read(i), k.scalar(k.args.headroom));
  store_each_row(k, rows, i, row.total, k.tile(k.args.sum));
  store_each_row(k, rows, i, row.peak, max);
}

void to_logit(Kernel<abi::RowArgs>& k) {
  const Halide::Var i("i");
  const Memory max = k.tile(k.args.max);
  const dsl::Epilogue row(max.read(i), k.tile(k.args.sum).read(i), {}, k.scalar(k.args.headroom));
  store_each_row(k, k.scalar(k.args.rows), i, row.log_sum_exp, max);
}

}  // namespace attnc::compiler::cpu
