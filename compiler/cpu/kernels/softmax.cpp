// The schedules of the running softmax, of dropout and of the merge.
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

void softmax(KernelBuilder& k) {
  const Expr keys = k.scalar(ATTNC_ARG(SoftmaxArgs, vectors)) * k.lanes();
  const Expr headroom = k.scalar(ATTNC_ARG(SoftmaxArgs, headroom));
  const Memory scores = score_tile(k, ATTNC_ARG(SoftmaxArgs, scores));
  const Memory max = k.tile(ATTNC_ARG(SoftmaxArgs, max), {});
  const Memory sum = k.tile(ATTNC_ARG(SoftmaxArgs, sum), {});
  const Memory rescale = k.tile(ATTNC_ARG(SoftmaxArgs, rescale), {});
  const Memory new_max = k.tile(ATTNC_ARG(SoftmaxArgs, spare), {});

  // Several rows at once hide the latency of the reductions and share their last steps.
  const Expr row_count = k.scalar(ATTNC_ARG(SoftmaxArgs, rows));
  for (const Span& rows : cover(row_count, std::min(8, k.lanes()), {4, 1})) {
    const dsl::Attention a({.keys = keys, .headroom = headroom});
    k.given(a.logits, scores);
    k.given(a.prior.max, max);
    k.given(a.prior.sum, sum);
    const auto reduce_rows = [&](const Func& f, const dsl::Reduction& reduction) {
      return reduced_by_rows(f, reduction, rows.step, k.lanes());
    };
    k.compute(reduce_rows(a.result.max, a.block_max), new_max, {rows.range()});
    k.compute(vectorized(a.rescale, rows.step), rescale, {rows.range()});
    k.compute(vectorized(a.weights, k.lanes()), scores, {{0, keys}, rows.range()});
    k.compute(reduce_rows(a.result.sum, a.block_sum), sum, {rows.range()});
    k.compute(vectorized(copy_of(new_max), rows.step), max, {rows.range()});
  }
}

void drop(KernelBuilder& k) {
  const dsl::Dropout dropout = {
      .first_key = k.scalar(ATTNC_ARG(DropArgs, first_key)),
      .threshold = k.scalar(ATTNC_ARG(DropArgs, threshold)),
      .factor = k.scalar(ATTNC_ARG(DropArgs, factor), Halide::Float(32)),
      .stream = k.tile(ATTNC_ARG(DropArgs, streams), {2}, Halide::UInt(32))};
  const dsl::Attention a({.dropout = dropout});
  k.given(a.weights, score_tile(k, ATTNC_ARG(DropArgs, weights)));
  k.compute(vectorized(a.kept_weights, k.lanes()), score_tile(k, ATTNC_ARG(DropArgs, kept)),
            whole_tile(k, ATTNC_ARG(DropArgs, rows), ATTNC_ARG(DropArgs, vectors)));
}

void merge(KernelBuilder& k) {
  const Expr width = k.scalar(ATTNC_ARG(MergeArgs, vectors)) * k.lanes();
  const Halide::Range rows(0, k.scalar(ATTNC_ARG(MergeArgs, rows)));
  const Memory max = k.tile(ATTNC_ARG(MergeArgs, max), {});
  const Memory sum = k.tile(ATTNC_ARG(MergeArgs, sum), {});
  const Memory values = k.tile(ATTNC_ARG(MergeArgs, values), {width});
  const dsl::Partial both =
      dsl::merge({max, sum, values}, {k.tile(ATTNC_ARG(MergeArgs, other_max), {}),
                                      k.tile(ATTNC_ARG(MergeArgs, other_sum), {}),
                                      k.tile(ATTNC_ARG(MergeArgs, other_values), {width})});
  // The maximum is stored last, because the other two need the old one.
  k.compute(vectorized(both.values, k.lanes()), values, {{0, width}, rows});
  k.compute(both.sum, sum, {rows});
  k.compute(copy_of(both.max), max, {rows});
}

}  // namespace attnc::compiler::cpu
