// The schedules of the matrix products, where nearly all the time goes.
#include <algorithm>

#include "compiler/cpu/kernels.h"
#include "compiler/cpu/tiling.h"
#include "dsl/attention.h"
#include "dsl/layer.h"

namespace attnc::compiler::cpu {
namespace {

using dsl::DType;
using Halide::TailStrategy;
using Halide::Var;

const std::vector<int> kLeftoverRows = {4, 2, 1};

Expr constant_or(KernelBuilder& k, int dim, const Field& field) {
  return dim == dsl::HeadShape::kAny ? k.scalar(field) : dim;
}

Func ones() {
  Func one("one");
  one(Var("j")) = 1.0f;
  return one;
}

/// (column, row) of a tensor, in f32.
Func widened(const Func& stored, DType type) {
  const Var x("x");
  const Var row("row");
  Func f("widened");
  f(x, row) = dsl::widen(stored(x, row), type);
  return f;
}

/// (d, x) of a matrix stored in strips: [x / lanes][d][x % lanes].
Func from_strips(KernelBuilder& k, const Field& field, const Expr& depth, DType type) {
  const Var d("d");
  const Var x("x");
  const Func strips = k.tile(field, {k.lanes(), depth * k.lanes()}, dsl::storage_type(type));
  Func f("unpacked");
  f(d, x) = dsl::widen(strips(x % k.lanes(), d, x / k.lanes()), type);
  return f;
}

/// What the prefill and decode schedules of Q K^T have in common.
struct ScoreOperands {
  ScoreOperands(KernelBuilder& k, const Expr& padded_dim)
      : rows(k.scalar(ATTNC_ARG(ScoreArgs, rows))),
        vectors(k.scalar(ATTNC_ARG(ScoreArgs, vectors))),
        queries(k.tile(ATTNC_ARG(ScoreArgs, queries), {padded_dim})),
        scores(k.tile(ATTNC_ARG(ScoreArgs, scores), {k.scalar(ATTNC_ARG(ScoreArgs, stride))})) {}

  Expr rows, vectors;
  Memory queries, scores;
};

/// Likewise for P V.
struct WeighOperands {
  WeighOperands(KernelBuilder& k, const Expr& dim, bool in_place)
      : in_place(in_place),
        rows(k.scalar(ATTNC_ARG(WeighArgs, rows))),
        keys(k.scalar(ATTNC_ARG(WeighArgs, keys))),
        vectors(vectors_in(dim, k.lanes())),
        weights(k.tile(ATTNC_ARG(WeighArgs, weights), {k.scalar(ATTNC_ARG(WeighArgs, stride))})),
        rescale(k.tile(ATTNC_ARG(WeighArgs, rescale), {})),
        output(k.tile(ATTNC_ARG(WeighArgs, output), {vectors * k.lanes()})) {
    k.look_ahead(ATTNC_ARG(WeighArgs, ahead), rows * vectors * (in_place ? keys : 1));
  }

  void compute(KernelBuilder& k, const Span& columns, const Span& height,
               const Func& values) const {
    const dsl::Attention a({.keys = keys});
    k.given(a.scaled_weights, weights);
    k.given(a.value, values);
    k.given(a.rescale, rescale);
    k.given(a.prior.values, output);
    schedule_outer_product(a.result.values, a.block_values, {height.step, columns.step}, k.lanes());
    k.compute(a.result.values, output, {columns.range(k.lanes()), height.range()});
    // Decode has only a tile or two, so it prefetches key by key.
    k.pace(in_place ? a.block_values.r.x.name() : "row_tile", height.step * columns.step);
  }

  bool in_place;
  Expr rows, keys, vectors;
  Memory weights, rescale, output;
};

}  // namespace

// Keys are in the lanes, so a row of scores is contiguous, as a row of a mask is.
void prefill_score(KernelBuilder& k, RegisterTile tile, int fixed_dim) {
  const Expr dim = constant_or(k, fixed_dim, ATTNC_ARG(ScoreArgs, dim));
  const Expr padded_dim = vectors_in(dim, k.lanes()) * k.lanes();
  const ScoreOperands in(k, padded_dim);
  k.look_ahead(ATTNC_ARG(ScoreArgs, ahead), in.rows * in.vectors);
  const Func keys = from_strips(k, ATTNC_ARG(ScoreArgs, keys.staged), padded_dim, DType::f32);
  for (const Span& columns : cover_columns(in.vectors, tile.vectors)) {
    for (const Span& rows : cover(in.rows, tile.rows, kLeftoverRows)) {
      const dsl::Attention a({.dim = dim});
      k.given(a.query, in.queries);
      k.given(a.key, keys);
      k.given(a.key_scale, ones());
      schedule_outer_product(a.scores, a.dot, {rows.step, columns.step}, k.lanes());
      k.compute(a.scores, in.scores, {columns.range(k.lanes()), rows.range()});
      k.pace("row_tile", rows.step * columns.step);
    }
  }
}

// Value components are in the lanes, so the output needs no transpose.
void prefill_weigh(KernelBuilder& k, RegisterTile tile, int value_dim) {
  const WeighOperands in(k, constant_or(k, value_dim, ATTNC_ARG(WeighArgs, dim)), false);
  const Func values = k.tile(ATTNC_ARG(WeighArgs, values.staged), {in.vectors * k.lanes()});
  for (const Span& columns : cover_columns(in.vectors, tile.vectors)) {
    for (const Span& rows : cover(in.rows, tile.rows, kLeftoverRows)) {
      in.compute(k, columns, rows, values);
    }
  }
}

// The head dimension is in the lanes, so keys are read as they lie. A tile has as many scores as a
// vector has lanes, which makes the tree that sums the lanes exactly full.
void decode_score(KernelBuilder& k, RegisterTile tile, int dim, DType cache) {
  const int padded_dim = k.target().vectors_in(dim) * k.lanes();
  const ScoreOperands in(k, padded_dim);
  const Memory stored = k.rows(ATTNC_ARG(ScoreArgs, keys.rows), dsl::storage_type(cache), dim);
  k.look_ahead(ATTNC_ARG(ScoreArgs, ahead), in.rows * in.vectors * padded_dim);
  const Func scales = cache == DType::i8 ? k.tile(ATTNC_ARG(ScoreArgs, keys.scales), {}) : ones();

  for (const Span& rows : cover(in.rows, std::min(tile.rows, k.lanes()), {2, 1})) {
    dsl::Attention a({.dim = padded_dim});
    k.given(a.query, in.queries);
    k.given(a.key, widened(stored, cache));
    k.given(a.key_scale, scales);

    const int keys = std::min(tile.vectors, k.lanes() / rows.step);
    const Var key_tile("key_tile");
    const Var row_tile("row_tile");
    a.scores.tile(a.j, a.i, key_tile, row_tile, a.j, a.i, keys, rows.step, TailStrategy::RoundUp)
        .reorder(a.j, a.i, row_tile, key_tile)
        .vectorize(a.j)
        .unroll(a.i);
    schedule_lane_reduction(a.scores, row_tile, a.dot, k.lanes()).update().reorder(a.i, a.j);
    k.compute(a.scores, in.scores, {{0, in.vectors * k.lanes()}, rows.range()});
    k.pace("step", rows.step * keys);
  }
}

void decode_weigh(KernelBuilder& k, RegisterTile tile, int value_dim, DType cache) {
  const WeighOperands in(k, value_dim, true);
  const Memory stored =
      k.rows(ATTNC_ARG(WeighArgs, values.rows), dsl::storage_type(cache), value_dim);
  if (cache == DType::i8) {
    const dsl::Attention a({});
    k.given(a.weights, in.weights);
    k.given(a.value_scale, k.tile(ATTNC_ARG(WeighArgs, values.scales), {}));
    k.compute(vectorized(a.scaled_weights, k.lanes()), in.weights,
              {{0, vectors_in(in.keys, k.lanes()) * k.lanes()}, {0, in.rows}});
  }
  const int vectors = k.target().vectors_in(value_dim);
  for (const Span& rows : cover(in.rows, tile.rows, {2, 1})) {
    const int widest = tile.vectors * std::min(2, tile.rows / rows.step);
    const bool one_more = vectors == widest + 1 && fits_registers(k.target(), {rows.step, vectors});
    for (const Span& columns : cover_columns(vectors, one_more ? vectors : widest)) {
      in.compute(k, columns, rows, widened(stored, cache));
    }
  }
}

void project(KernelBuilder& k, RegisterTile tile, DType type) {
  const Expr depth = k.scalar(ATTNC_ARG(ProjectArgs, depth));
  const Expr width = k.scalar(ATTNC_ARG(ProjectArgs, width));
  const Expr row_count = k.scalar(ATTNC_ARG(ProjectArgs, rows));
  const Memory input = k.rows(ATTNC_ARG(ProjectArgs, input), Halide::Float(32));
  const Memory prior = k.rows(ATTNC_ARG(ProjectArgs, prior), Halide::Float(32), width);
  const Memory output = k.rows(ATTNC_ARG(ProjectArgs, output), Halide::Float(32), width);
  const Func weights = from_strips(k, ATTNC_ARG(ProjectArgs, weights),
                                   k.scalar(ATTNC_ARG(ProjectArgs, strip_depth)), type);
  k.look_ahead(ATTNC_ARG(ProjectArgs, ahead), row_count * vectors_in(width, k.lanes()));
  for (const Span& columns : cover(vectors_in(width, k.lanes()), tile.vectors, {1})) {
    for (const Span& rows : cover(row_count, tile.rows, kLeftoverRows)) {
      const dsl::Projection p(depth);
      k.given(p.input, input);
      k.given(p.weight, weights);
      k.given(p.prior, prior);
      schedule_outer_product(p.result, p.product, {rows.step, columns.step}, k.lanes());
      k.compute(p.result, output, {columns.range(k.lanes()), rows.range()});
      k.pace("row_tile", rows.step * columns.step);
    }
  }
}

}  // namespace attnc::compiler::cpu
