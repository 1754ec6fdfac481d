// The two products of attention for a few query rows, on keys and values where they lie.
//
// These run at the speed of memory, so they prefetch from inside their reductions. Each stride of
// a reduction is unrolled, to be long enough to repay that and short enough to keep it even.
#include <algorithm>

#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {
namespace {

using dsl::DType;
using Halide::TailStrategy;
using Halide::Var;

constexpr int kBytesPerStride = 512;
constexpr int kMultiplyAddsPerStride = 64;

/// The most steps of `tile` that divide `steps` and fit in a stride.
int steps_per_stride(const KernelBuilder& k, RegisterTile tile, DType cache, int steps) {
  const int bytes = tile.vectors * k.lanes() * bytes_of(cache);
  int count = std::clamp(
      std::min(kBytesPerStride / bytes, kMultiplyAddsPerStride / (tile.rows * tile.vectors)), 1,
      steps);
  while (steps % count != 0) --count;
  return count;
}

}  // namespace

// The head dimension is in the lanes. A tile is rows x keys, each with a vector of partial sums.
void decode_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, int dim, DType cache) {
  const int steps = k.target().vectors_in(dim);
  const ScoreOperands in(k, steps * k.lanes(), Arithmetic::f32);
  const Expr keys = in.vectors * k.lanes();
  const Func stored = stored_rows(k, k.args.keys.rows, cache, dim);
  k.look_ahead(k.args.ahead, in.rows * keys * steps);

  for (const Span& rows : cover_rows(in.rows, largest.rows)) {
    const RegisterTile tile = {
        rows.step, std::clamp(k.target().registers / 2 / rows.step, 1, largest.vectors)};
    dsl::Attention a({.dim = steps * k.lanes()});
    k.given(a.query, in.queries);
    k.given(a.key, stored);

    const Var key_tile("key_tile");
    const Var row_tile(kRowTile);
    Func dots("dots");
    dots(a.j, a.i) = a.dot.total(a.j, a.i);
    dots.tile(a.j, a.i, key_tile, row_tile, a.j, a.i, tile.vectors, tile.rows,
              TailStrategy::RoundUp)
        .reorder(a.j, a.i, row_tile, key_tile)
        .vectorize(a.j)
        .unroll(a.i);
    const Halide::RVar step("step");
    const int unrolled = steps_per_stride(k, tile, cache, steps);
    schedule_lane_reduction(dots, row_tile, a.dot, k.lanes(), step)
        .update()
        .reorder(a.i, a.j)
        .split(step, Halide::RVar(kStride), step, unrolled)
        .unroll(step);
    k.compute(dots, in.scores, {{0, keys}, rows.range()});
    k.pace(unrolled == steps ? kRowTile : kStride, tile.rows * tile.vectors * unrolled);
  }

  // A tile's rows are narrower than a vector, so the rest is cheaper as a pass of its own.
  const dsl::Attention a({});
  k.given(a.dot.total, in.scores);
  k.given(a.key_scale, cache == DType::i8 ? k.tile(k.args.keys.scales) : ones());
  k.compute(vectorized(a.scores, k.lanes()), in.scores, {{0, keys}, {0, in.rows}});
}

void decode_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, int value_dim,
                         DType cache) {
  const WeightedSumOperands in(k, value_dim, Arithmetic::f32);
  const Expr keys = vectors_in(in.keys, k.lanes()) * k.lanes();
  const Func stored = stored_rows(k, k.args.values.rows, cache, value_dim);
  k.look_ahead(k.args.ahead, in.rows * in.vectors * keys);
  if (cache == DType::i8) {
    const dsl::Attention a({});
    k.given(a.weights, in.weights);
    k.given(a.value_scale, k.tile(k.args.values.scales));
    k.compute(vectorized(a.scaled_weights, k.lanes()), in.weights, {{0, keys}, {0, in.rows}});
  }

  const int vectors = k.target().vectors_in(value_dim);
  for (const Span& rows : cover_rows(in.rows, largest.rows)) {
    const int widest = widened_for(largest, rows.step);
    const bool one_more = vectors == widest + 1 && fits_registers(k.target(), {rows.step, vectors});
    for (const Span& columns : cover_columns(vectors, one_more ? vectors : widest)) {
      const RegisterTile tile = {rows.step, columns.step};
      const int unrolled = steps_per_stride(k, tile, cache, k.lanes());
      const dsl::Attention a = in.bind(k, keys, stored);
      schedule_outer_product(a.result.values, a.block_values, tile, k.lanes(), unrolled);
      k.compute(a.result.values, in.output, {columns.range(k.lanes()), rows.range()});
      k.pace(kStride, tile.rows * tile.vectors * unrolled);
    }
  }
}

}  // namespace attnc::compiler::cpu
