#include "compiler/cpu/builder/tiling.h"

#include <algorithm>

namespace attnc::compiler::cpu {

using Halide::MemoryType;
using Halide::RVar;
using Halide::TailStrategy;
using Halide::Var;
using Halide::Internal::simplify;

std::vector<Span> cover(const Expr& total, int largest, const std::vector<int>& smaller) {
  std::vector<Span> spans;
  Expr done = 0;
  Expr rest = total;
  const auto take = [&](int step) {
    const Expr extent = simplify(rest / step * step);
    if (!Halide::Internal::is_const_zero(extent)) spans.push_back({done, extent, step});
    done = simplify(done + extent);
    rest = simplify(rest % step);
  };
  take(largest);
  for (const int step : smaller) {
    if (step < largest) take(step);
  }
  return spans;
}

std::vector<Span> cover_rows(const Expr& rows, int largest) {
  return cover(rows, largest, {4, 2, 1});
}

std::vector<Span> cover_few_rows(const Expr& rows, int largest) {
  return cover(rows, largest, {4, 3, 2, 1});
}

std::vector<Span> cover_columns(const Expr& vectors, int largest) {
  const auto remainder = Halide::Internal::as_const_int(simplify(vectors % largest));
  if (remainder && *remainder > 0) return cover(vectors, largest, {static_cast<int>(*remainder)});
  return cover(vectors, largest, {2, 1});
}

int widened_for(RegisterTile tile, int rows) {
  constexpr int kEnoughSums = 8;
  int vectors = tile.vectors;
  while (2 * vectors * rows <= std::min(kEnoughSums, tile.rows * tile.vectors)) vectors *= 2;
  return vectors;
}

std::vector<Patch> cover_product(const Expr& rows, const Expr& vectors, RegisterTile largest,
                                 int lanes) {
  std::vector<Patch> patches;
  for (const Span& down : cover_rows(rows, largest.rows)) {
    for (const Span& across : cover_columns(vectors, widened_for(largest, down.step)))
      patches.push_back({{down.step, across.step}, {across.range(lanes), down.range()}});
  }
  return patches;
}

std::vector<Patch> cover_any_width(const Expr& rows, const Expr& vectors, RegisterTile largest,
                                   int lanes, int most_rows) {
  std::vector<Patch> patches;
  for (const Span& across : cover(vectors, largest.vectors, {3, 2, 1})) {
    const int fitting = largest.rows * largest.vectors / across.step;
    for (const Span& down : cover_rows(rows, std::max(std::min(fitting, most_rows), largest.rows)))
      patches.push_back({{down.step, across.step}, {across.range(lanes), down.range()}});
  }
  return patches;
}

std::vector<Patch> cover_head(const Expr& rows, const Expr& vectors, RegisterTile largest,
                              int lanes) {
  return Halide::Internal::is_const(simplify(vectors))
             ? cover_product(rows, vectors, largest, lanes)
             : cover_any_width(rows, vectors, largest, lanes, 2 * largest.rows);
}

int steps_in_stride(const KernelBuilder& k, Arithmetic arithmetic) {
  return std::min(kUnrolled, k.lanes() / per_word(arithmetic));
}

Expr whole_strides(const KernelBuilder& k, const Expr& terms, Arithmetic arithmetic) {
  const int stride = steps_in_stride(k, arithmetic) * per_word(arithmetic);
  return vectors_in(terms, stride) * stride;
}

Expr vectors_in(const Expr& width, int lanes) { return simplify((width + lanes - 1) / lanes); }

Func transposed(const Func& f) {
  const Var first = f.args()[0];
  const Var second = f.args()[1];
  Func result("transposed");
  result(second, first) = f(first, second);
  return result;
}

Func vectorized(Func f, int lanes) {
  return lanes == 1 ? f : f.vectorize(f.args()[0], lanes, TailStrategy::RoundUp);
}

Func vectorized(Func f, int lanes, int rows) {
  const Var x = f.args()[0];
  const Var i = f.args()[1];
  return f.tile(x, i, Var("column"), Var(kRowTile), x, i, lanes, rows, TailStrategy::RoundUp)
      .vectorize(x)
      .unroll(i);
}

int rows_at_once(const KernelBuilder& k) { return std::min(8, k.lanes()); }

void store_each_row(KernelBuilder& k, const Expr& rows, const Var& i, const Expr& value,
                    const Memory& destination) {
  for (const Span& some : cover(rows, rows_at_once(k), {1})) {
    const Func f("of_row");
    f(i) = value;
    k.compute(vectorized(f, some.step), destination, {some.range()});
  }
}

void schedule_outer_product(Func out, dsl::Reduction sum, RegisterTile tile, int lanes,
                            int unrolled) {
  const Var x = out.args()[0];
  const Var i = out.args()[1];
  const Var column_tile("column_tile");
  const Var row_tile(kRowTile);
  const auto in_registers = [&](Halide::Stage stage) {
    stage.vectorize(x, lanes, TailStrategy::RoundUp).unroll(x).unroll(i);
  };

  // Rows run inside columns, so that a panel of `right` stays in L1 while the rows go by.
  out.tile(x, i, column_tile, row_tile, x, i, tile.vectors * lanes, tile.rows,
           TailStrategy::RoundUp)
      .reorder(x, i, row_tile, column_tile);
  in_registers(out);
  sum.total.compute_at(out, row_tile).reorder_storage(x, i).store_in(MemoryType::Register);
  in_registers(sum.total.reorder(x, i));
  const RVar step(kStep);
  in_registers(sum.total.update()
                   .reorder(x, i, sum.r)
                   .split(sum.r.x, RVar(kStride), step, unrolled)
                   .unroll(step));
}

Func schedule_lane_reduction(const Func& out, const Var& at, dsl::Reduction sum, int lanes,
                             const RVar& step) {
  const RVar in_vector("in_vector");
  const Var lane("lane");
  const std::vector<Var> tile = sum.total.args();
  Func by_lane = sum.total.update().split(sum.r.x, step, in_vector, lanes).rfactor(in_vector, lane);

  std::vector<Var> lane_first = {lane};
  lane_first.insert(lane_first.end(), tile.begin(), tile.end());
  std::vector<Halide::VarOrRVar> order(lane_first.begin(), lane_first.end());
  by_lane.compute_at(out, at).reorder_storage(lane_first).reorder(order).vectorize(lane);
  order.emplace_back(step);
  by_lane.update().reorder(order).vectorize(lane);

  sum.total.compute_at(out, at).update().atomic().vectorize(in_vector);
  for (const Var& v : tile) {
    by_lane.unroll(v).update().unroll(v);
    sum.total.vectorize(v).update().vectorize(v);
  }
  return by_lane;
}

Func reduced_by_rows(Func out, const dsl::Reduction& sum, int rows, int lanes) {
  const Var i = out.args()[0];
  const Var row_tile(kRowTile);
  out.split(i, row_tile, i, rows, TailStrategy::RoundUp).vectorize(i);
  schedule_lane_reduction(out, row_tile, sum, lanes);
  return out;
}

void find_ranges(KernelBuilder& k, const dsl::Operand& operand, const Halide::Range& rows,
                 int height, const Memory& ranges, const Memory& inverses) {
  k.compute(reduced_by_rows(operand.range, operand.peak, height, k.lanes()), ranges, {rows});
  k.compute(vectorized(operand.inverse, height), inverses, {rows});
}

}  // namespace attnc::compiler::cpu
