// The two products of attention for a few query rows, on keys and values where they lie.
//
// These run at the speed of memory, so they prefetch from inside their reductions. Each stride of
// a reduction is unrolled, to be long enough to repay that and short enough to keep it even.
#include <algorithm>
#include <bit>

#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {
namespace {

using dsl::DType;
using Halide::TailStrategy;
using Halide::Var;

constexpr int kAny = dsl::HeadShape::kAny;
constexpr int kBytesPerStride = 512;
constexpr int kMultiplyAddsPerStride = 64;

/// The most steps of `tile` that divide `steps` and fit in a stride.
int steps_per_stride(const KernelBuilder& k, RegisterTile tile, DType cache, int steps) {
  const int bytes = tile.vectors * k.lanes() * bytes_in(cache, abi::kBlock) / abi::kBlock;
  int count = std::clamp(
      std::min(kBytesPerStride / bytes, kMultiplyAddsPerStride / (tile.rows * tile.vectors)), 1,
      steps);
  while (steps % count != 0) --count;
  return count;
}

/// A vector of words holds two of bf16, which a shift and a mask take out at half the cost of
/// widening them in order. So the products take each such stretch of components *dealt*: first the
/// even ones, and then the odd.
bool is_dealt(const KernelBuilder& k, DType cache, int dim) {
  return cache == DType::bf16 && dim != kAny && dim % (2 * k.lanes()) == 0;
}

/// (column, row) of a cache in f32, in the order that the products take its components.
Func cached(KernelBuilder& k, RowTable rows, DType cache, int dim, const Expr& width) {
  if (!is_dealt(k, cache, dim)) return stored_rows(k, rows, cache, width);
  const Var x("x");
  const Var row("row");
  const int lanes = k.lanes();
  const Memory words = k.rows(rows, Halide::UInt(32), {.elements = dim / 2, .size = 2 * dim});
  const Expr word = words.read((x / (2 * lanes) * lanes) + (x % lanes), row);
  const Func f("dealt");
  f(x, row) =
      Halide::reinterpret<float>(select(x / lanes % 2 == 0, word << 16, word & Expr(0xFFFF0000U)));
  return f;
}

/// Copies `rows` rows of `dim` components into `to`, dealt or else put back in order.
Memory reordered(KernelBuilder& k, const Func& from, const float* const& to, int dim,
                 const Expr& rows, bool deal) {
  const Var lane("lane");
  const Var odd("odd");
  const Var stretch("stretch");
  const Var i("i");
  const int lanes = k.lanes();
  const Expr first = stretch * 2 * lanes;
  Func moved("moved");
  if (deal) {
    moved(lane, odd, stretch, i) = from(first + (2 * lane) + odd, i);
  } else {
    moved(odd, lane, stretch, i) = from(first + (odd * lanes) + lane, i);
  }
  const int inner = deal ? lanes : 2;
  k.compute(moved.vectorize(lane).unroll(odd), k.tile(to, {inner, 2 * lanes, dim}),
            {{0, inner}, {0, 2 * lanes / inner}, {0, dim / (2 * lanes)}, {0, rows}});
  return k.tile(to, {dim});
}

/// With the keys of a large tile unrolled, LLVM widens all their 16-bit vectors first, and spills.
void schedule_sum(const Func& out, dsl::Reduction sum, RegisterTile tile, int lanes, int stride,
                  bool widens) {
  constexpr int kSumsOfALargeTile = 12;
  schedule_outer_product(out, sum, tile, lanes, stride);
  if (widens && tile.rows * tile.vectors >= kSumsOfALargeTile)
    sum.total.update().serial(Halide::RVar(kStep));
}

}  // namespace

// The head dimension is in the lanes. A tile is rows x keys, each with a vector of partial sums.
void decode_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, int dim, DType cache,
                  int streams) {
  const Expr width = constant_or(k, dim, k.args.dim);
  const Expr steps = vectors_in(width, k.lanes());
  const ScoreOperands in(k, steps * k.lanes(), Arithmetic::f32);
  const Expr keys = in.vectors * k.lanes();
  const Func stored = cached(k, k.args.keys.rows, cache, dim, width);
  const Memory queries = is_dealt(k, cache, dim)
                             ? reordered(k, in.queries, k.args.scratch.tile, dim, in.rows, true)
                             : in.queries;
  k.look_ahead(k.args.ahead, in.rows * keys * (dim == kAny ? 1 : steps), streams);

  for (const Span& rows : cover_few_rows(in.rows, largest.rows)) {
    const int room =
        static_cast<int>(std::bit_floor<unsigned>(k.target().registers / 2 / rows.step));
    const RegisterTile tile = {rows.step, std::clamp(room, 1, largest.vectors)};
    dsl::Attention a({.dim = steps * k.lanes()});
    k.given(a.query, queries);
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
    const Halide::RVar step(kStep);
    // The general kernel knows no divisor of its steps, so it counts each tile as one.
    const int counted = std::max(k.target().vectors_in(dim), 1);
    const int unrolled = steps_per_stride(k, tile, cache, counted);
    schedule_lane_reduction(dots, row_tile, a.dot, k.lanes(), step)
        .update()
        .reorder(a.i, a.j)
        .split(step, Halide::RVar(kStride), step, unrolled)
        .unroll(step);
    k.compute(dots, in.scores, {{0, keys}, rows.range()});
    k.pace(unrolled == counted ? kRowTile : kStride, tile.rows * tile.vectors * unrolled);
  }

  // A tile's rows are narrower than a vector, so the rest is cheaper as a pass of its own.
  const dsl::Attention a({});
  k.given(a.dot.total, in.scores);
  k.given(a.key_scale, cache == DType::i8 ? k.tile(k.args.keys.scales) : ones());
  k.compute(vectorized(a.scores, k.lanes()), in.scores, {{0, keys}, {0, in.rows}});
}

void decode_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, int value_dim,
                         DType cache, int streams) {
  const Expr width = constant_or(k, value_dim, k.args.dim);
  const WeightedSumOperands in(k, width, Arithmetic::f32);
  const Expr keys = vectors_in(in.keys, k.lanes()) * k.lanes();
  const Func stored = cached(k, k.args.values.rows, cache, value_dim, width);
  k.look_ahead(k.args.ahead, in.rows * in.vectors * keys, streams);
  if (cache == DType::i8) {
    const dsl::Attention a({});
    k.given(a.weights, in.weights);
    k.given(a.value_scale, k.tile(k.args.values.scales));
    k.compute(vectorized(a.scaled_weights, k.lanes()), in.weights, {{0, keys}, {0, in.rows}});
  }

  // A dealt tile takes both halves of each word, and leaves its totals to be put back in order.
  const bool dealt = is_dealt(k, cache, value_dim);
  const bool widens = cache != DType::f32 && !is_quantised(cache) && !dealt;
  const int unit = dealt ? 2 : 1;
  const int vectors = k.target().vectors_in(value_dim);
  const Memory totals = k.tile(k.args.scratch.tile, {value_dim});
  for (const Span& rows : cover_few_rows(in.rows, largest.rows)) {
    const int widest = widened_for(largest, rows.step);
    const bool one_more = vectors == widest + 1 && fits_registers(k.target(), {rows.step, vectors});
    for (const Span& columns :
         value_dim == kAny
             ? cover(in.vectors, widest, {7, 6, 5, 4, 3, 2, 1})
             : cover_columns(vectors / unit, std::max((one_more ? vectors : widest) / unit, 1))) {
      const RegisterTile tile = {rows.step, columns.step * unit};
      const int stride = steps_per_stride(k, tile, cache, value_dim == kAny ? 4 : k.lanes());
      const dsl::Attention a = in.bind(k, keys, stored);
      Func result = a.result.values;
      if (dealt) {
        result = Func("dealt_totals");
        result(a.x, a.i) = a.block_values.total(a.x, a.i);
      }
      schedule_sum(result, a.block_values, tile, k.lanes(), stride, widens);
      k.compute(result, dealt ? totals : in.output,
                {columns.range(unit * k.lanes()), rows.range()});
      k.pace(kStride, tile.rows * tile.vectors * stride);
    }
  }
  if (!dealt) return;
  reordered(k, totals, k.args.scratch.tile, value_dim, in.rows, false);
  in.add_totals(k, k.args.scratch.tile);
}

}  // namespace attnc::compiler::cpu
