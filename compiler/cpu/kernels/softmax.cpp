// The schedules of the running softmax, of dropout, of the merge and of the epilogue.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"
#include "dsl/algorithm/attention.h"

namespace attnc::compiler::cpu {
namespace {

Func copy_of(const Func& f) {
  const Halide::Var i("i");
  Func copy("copy");
  copy(i) = f(i);
  return copy;
}

}  // namespace

void softmax(Kernel<abi::SoftmaxArgs>& k, Arithmetic arithmetic) {
  const Expr keys = k.scalar(k.args.vectors) * k.lanes();
  const Expr headroom = k.scalar(k.args.headroom);
  const Memory scores = score_tile(k, k.args.scores);
  const Memory max = k.tile(k.args.max);
  const Memory sum = k.tile(k.args.sum);
  const Memory rescale = k.tile(k.args.rescale);
  const Memory new_max = k.tile(k.args.spare);

  // Several rows at once hide the latency of the reductions and share their last steps.
  const Expr row_count = k.scalar(k.args.rows);
  for (const Span& rows : cover(row_count, rows_at_once(k), {4, 1})) {
    const dsl::Attention a({.arithmetic = arithmetic, .keys = keys, .headroom = headroom});
    k.given(a.logits, scores);
    k.given(a.prior.max, max);
    k.given(a.prior.sum, sum);
    const auto reduce_rows = [&](const Func& f, const dsl::Reduction& reduction) {
      return reduced_by_rows(f, reduction, rows.step, k.lanes());
    };
    k.compute(reduce_rows(a.result.max, a.block_max), new_max, {rows.range()});
    k.compute(vectorized(a.rescale, rows.step), rescale, {rows.range()});
    k.compute(vectorized(a.weights, k.lanes(), std::min(rows.step, 4)), scores,
              {{0, keys}, rows.range()});
    k.compute(reduce_rows(a.result.sum, a.block_sum), sum, {rows.range()});
    k.compute(vectorized(copy_of(new_max), rows.step), max, {rows.range()});
  }
}

void drop(Kernel<abi::DropArgs>& k) {
  const dsl::Dropout dropout = {.first_key = k.scalar(k.args.first_key),
                                .threshold = k.scalar(k.args.threshold),
                                .factor = k.scalar(k.args.factor),
                                .stream = k.tile(k.args.streams, {2})};
  const dsl::Attention a({.dropout = dropout});
  k.given(a.weights, score_tile(k, k.args.weights));
  k.compute(vectorized(a.kept_weights, k.lanes()), score_tile(k, k.args.kept),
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
