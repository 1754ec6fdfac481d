// The layer's own kernels: its projections, on weights packed into strips, and the steps around
// them.
#include <algorithm>

#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"
#include "dsl/algorithm/layer.h"

namespace attnc::compiler::cpu {

namespace {

/// A product prefetches before each *stretch* of this many steps. A whole tile would take longer
/// than the prefetches that a core can have in flight.
constexpr int kStretchSteps = 16;
constexpr const char* kStretch = "stretch";
static_assert(abi::kDepthGroup % (kStretchSteps * per_word(Arithmetic::i8)) == 0);

/// (d, x) in f32, of weights in strips. Those of bf16 are in pairs, which its arithmetic reads too.
Func widened_weights(Kernel<abi::ProjectArgs>& k, dsl::DType type, const Expr& strip_depth) {
  const Halide::Var d("d");
  const Halide::Var x("x");
  const Func f("weights");
  if (type == dsl::DType::bf16) {
    const Expr low = from_strips(k, k.args.weights, strip_depth, Halide::UInt(32))(d / 2, x);
    const Expr high = from_strips(k, k.args.weights_again, strip_depth, Halide::UInt(32))(d / 2, x);
    f(d, x) = Halide::reinterpret<float>(select(d % 2 == 0, low << 16, high & Expr(0xFFFF0000U)));
  } else {
    const Func stored = from_strips(k, k.args.weights, strip_depth, dsl::storage_type(type));
    f(d, x) = dsl::widen(stored(d, x), type);
  }
  return f;
}

/// Returns `words(d, i)` without those before `first`.
Func from_word(const Func& words, const Expr& first) {
  const Halide::Var d("d");
  const Halide::Var i("i");
  const Func f("later_words");
  f(d, i) = words(d + first, i);
  return f;
}

}  // namespace

void project(Kernel<abi::ProjectArgs>& k, RegisterTile tile, dsl::DType type,
             Arithmetic arithmetic) {
  const Expr words = k.scalar(k.args.depth);
  const Expr stretches = words / kStretchSteps;
  const Expr width = k.scalar(k.args.width);
  const Expr row_count = k.scalar(k.args.rows);
  const Expr strip_depth = k.scalar(k.args.strip_depth);
  const Memory input = k.rows(k.args.input, dsl::word_type(arithmetic));
  const Memory prior = k.rows(k.args.prior, Halide::Float(32), width);
  const Memory output = k.rows(k.args.output, Halide::Float(32), width);
  const Memory input_steps = k.tile(k.args.input_steps);
  const Memory weight_steps = k.tile(k.args.weight_steps);
  const Memory offsets = k.tile(k.args.offsets);
  const Func weights = arithmetic == Arithmetic::f32 ? widened_weights(k, type, strip_depth)
                                                     : from_strips(k, k.args.weights, strip_depth,
                                                                   dsl::word_type(arithmetic));
  const auto product_over = [&](const Expr& first, const Expr& count, const Memory& start) {
    dsl::Projection p(arithmetic, count * per_word(arithmetic), k.target().zero_point(arithmetic));
    k.given(p.product.left, from_word(input, first));
    k.given(p.product.right, from_word(weights, first));
    k.given(p.inputs.step, input_steps);
    k.given(p.weights.step, weight_steps);
    k.given(p.offset, offsets);
    k.given(p.prior, start);
    return p;
  };

  // A row's tile depends on the batch, so all tiles must round alike. LLVM keeps a chain of fused
  // multiply-adds in order, but regroups plain additions.
  const int unrolled = k.target().fuses(arithmetic) ? kUnrolled : 1;

  // LLVM loads pairs of bf16 weights early, which leaves AVX2 registers for six strips, not eight.
  const int widest = type == dsl::DType::bf16 ? 3 * tile.vectors : k.target().registers;

  k.look_ahead(k.args.ahead, row_count * vectors_in(width, k.lanes()) * max(stretches, 1));

  // One or two rows take many strips at once, since memory serves several streams faster than one.
  for (const Span& rows : cover_rows(row_count, tile.rows)) {
    const int vectors = std::min(widened_for(tile, rows.step), widest);
    for (const Span& columns : cover(vectors_in(width, k.lanes()), vectors, {tile.vectors, 1})) {
      dsl::Projection p = product_over(0, stretches * kStretchSteps, prior);
      schedule_outer_product(p.result, p.product, {rows.step, columns.step}, k.lanes(), unrolled);
      p.product.total.update().split(Halide::RVar(kStride), Halide::RVar(kStretch),
                                     Halide::RVar(kStride), kStretchSteps / unrolled);
      k.compute(p.result, output, {columns.range(k.lanes()), rows.range()});
      k.pace(kStretch, rows.step * columns.step);
    }
  }

  // The last few words get a pass of their own, since a ragged stretch would spill a large tile.
  if (is_integer(arithmetic)) return;
  const Expr rest = words % kStretchSteps;
  for (const Span& rows : cover(row_count, 4, {1})) {
    const dsl::Projection p = product_over(words - rest, rest, output);
    schedule_outer_product(p.result, p.product, {rows.step, 1}, k.lanes(), 1);
    k.compute(p.result, output, {{0, vectors_in(width, k.lanes()) * k.lanes()}, rows.range()},
              rest > 0);
  }
}

// Each row is summed alone, and so in the same order however many there are.
void round_rows(Kernel<abi::RoundArgs>& k, dsl::DType type, Arithmetic arithmetic) {
  constexpr int kGroup = abi::kDepthGroup;
  const Expr width = k.scalar(k.args.width);
  const Halide::Range columns(0, vectors_in(width, kGroup) * kGroup);
  const Halide::Range rows(0, k.scalar(k.args.count));
  const Expr zero_point =
      select(k.scalar(k.args.is_input) != 0, k.target().zero_point(arithmetic), 0);
  Func stored = stored_rows(k, k.args.rows, type, width);
  const dsl::Operand operand =
      dsl::projection_operand(arithmetic, stored, columns.extent, zero_point);
  if (is_integer(arithmetic)) {
    const Memory inverses = k.tile(k.args.inverses);
    const Halide::Var x = stored.args()[0];
    const bool rotates = arithmetic == Arithmetic::i8;
    if (rotates) stored.compute_at(operand.values, x).vectorize(x, k.lanes()).unroll(x);
    k.compute(vectorized(operand.values, rotates ? kGroup : k.lanes()),
              k.tile(k.args.spare, {columns.extent}), {columns, rows});
    k.compute(reduced_by_rows(operand.range, operand.peak, 1, kGroup), k.tile(k.args.ranges),
              {rows});
    k.compute(reduced_by_rows(operand.levels, operand.squares, 1, kGroup), inverses, {rows});
    k.compute(operand.step, k.tile(k.args.steps), {rows});
    k.compute(operand.inverse, inverses, {rows});
  }
  const Memory words = k.tile(k.args.words, {k.scalar(k.args.stride) * per_word(arithmetic)},
                              dsl::element_type(arithmetic));
  k.compute(vectorized(operand.elements, is_integer(arithmetic) ? kGroup : k.lanes()), words,
            {columns, rows});
}

void rotate(Kernel<abi::RotateArgs>& k) {
  const Expr width = k.scalar(k.args.width);
  const Region all = {{0, vectors_in(width, k.lanes()) * k.lanes()}, {0, k.scalar(k.args.count)}};
  const Memory first = k.rows(k.args.first, Halide::Float(32), width);
  const Memory second = k.rows(k.args.second, Halide::Float(32), width);
  const Memory spare = k.tile(k.args.spare, {k.scalar(k.args.stride)});
  const dsl::Rotation r;
  k.given(r.first, first);
  k.given(r.second, second);
  k.given(r.cos, k.rows(k.args.cos, Halide::Float(32), width));
  k.given(r.sin, k.rows(k.args.sin, Halide::Float(32), width));

  // The second half needs the old first half, so the new one waits in scratch.
  const Halide::Var x("x");
  const Halide::Var i("i");
  const Func moved("moved");
  moved(x, i) = r.new_first(x, i);
  k.compute(vectorized(r.new_first, k.lanes()), spare, all);
  k.compute(vectorized(r.new_second, k.lanes()), second, all);
  k.compute(vectorized(moved, k.lanes()), first, all);
}

void normalise(Kernel<abi::NormaliseArgs>& k) {
  const Expr width = k.scalar(k.args.width);
  const Expr padded_width = vectors_in(width, k.lanes()) * k.lanes();
  const Halide::Range all(0, k.scalar(k.args.count));
  const Memory rows = k.rows(k.args.rows, Halide::Float(32), width);
  const dsl::Normalisation n(width, padded_width, k.scalar(k.args.epsilon));
  k.given(n.input, rows);
  k.given(n.gain, k.tile(k.args.gains));
  schedule_lane_reduction(n.factor, n.factor.args()[0], n.squares, k.lanes());
  k.compute(n.factor, k.tile(k.args.spare), {all});
  k.compute(vectorized(n.result, k.lanes()), rows, {{0, padded_width}, all});
}

void gate(Kernel<abi::GateArgs>& k) {
  const Memory outputs = k.tile(k.args.outputs);
  k.compute(vectorized(dsl::gated(outputs, k.tile(k.args.logits)), k.lanes()), outputs,
            {{0, k.scalar(k.args.vectors) * k.lanes()}});
}

}  // namespace attnc::compiler::cpu
