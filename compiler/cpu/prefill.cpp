// The two products of attention for many query rows, on staged keys and values.
#include "compiler/cpu/kernels.h"
#include "compiler/cpu/operands.h"

namespace attnc::compiler::cpu {
namespace {

/// Staged operands are padded with zeros to whole vectors, so a reduction needs no tail.
Expr whole_strides(const Expr& steps) { return vectors_in(steps, kUnrolled) * kUnrolled; }

Expr constant_or(KernelBuilder& k, int dim, const Field& field) {
  return dim == dsl::HeadShape::kAny ? k.scalar(field) : dim;
}

}  // namespace

// Keys are in the lanes, so a row of scores is contiguous, as a row of a mask is.
void prefill_score(KernelBuilder& k, RegisterTile tile, int fixed_dim) {
  const Expr dim = constant_or(k, fixed_dim, ATTNC_ARG(ScoreArgs, dim));
  const Expr padded_dim = vectors_in(dim, k.lanes()) * k.lanes();
  const ScoreOperands in(k, padded_dim);
  const Func keys = from_strips(k, ATTNC_ARG(ScoreArgs, keys.staged), padded_dim, dsl::DType::f32);
  k.look_ahead(ATTNC_ARG(ScoreArgs, ahead), in.rows * in.vectors);
  for (const Span& rows : cover_rows(in.rows, tile.rows)) {
    for (const Span& columns : cover_columns(in.vectors, widened_for(tile, rows.step))) {
      const dsl::Attention a({.dim = whole_strides(dim)});
      k.given(a.query, in.queries);
      k.given(a.key, keys);
      k.given(a.key_scale, ones());
      schedule_outer_product(a.scores, a.dot, {rows.step, columns.step}, k.lanes());
      k.compute(a.scores, in.scores, {columns.range(k.lanes()), rows.range()});
      k.pace(kRowTile, rows.step * columns.step);
    }
  }
}

// Value components are in the lanes, so the output needs no transpose.
void prefill_weigh(KernelBuilder& k, RegisterTile tile, int value_dim) {
  const WeighOperands in(k, constant_or(k, value_dim, ATTNC_ARG(WeighArgs, dim)));
  const Func values =
      k.tile(ATTNC_ARG(WeighArgs, values.staged), {abi::odd_lines(in.vectors * k.lanes())});
  k.look_ahead(ATTNC_ARG(WeighArgs, ahead), in.rows * in.vectors);
  for (const Span& rows : cover_rows(in.rows, tile.rows)) {
    for (const Span& columns : cover_columns(in.vectors, widened_for(tile, rows.step))) {
      const dsl::Attention a = in.bind(k, whole_strides(in.keys), values);
      schedule_outer_product(a.result.values, a.block_values, {rows.step, columns.step}, k.lanes());
      k.compute(a.result.values, in.output, {columns.range(k.lanes()), rows.range()});
      k.pace(kRowTile, rows.step * columns.step);
    }
  }
}

}  // namespace attnc::compiler::cpu
