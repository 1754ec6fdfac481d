// The kernels that turn rows into the words of a narrow arithmetic.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {
namespace {

using Halide::Var;

/// The source of `quantise` and `interleave`.
struct Source {
  Source(Kernel<abi::QuantiseArgs>& k, dsl::DType type)
      : rows(0, k.scalar(k.args.count) * k.lanes()), stride(k.scalar(k.args.stride)) {
    const Expr width = k.scalar(k.args.width);
    const Func stored = widened_rows(k, k.args.rows, k.args.row_scales, type, width);
    const Var x("x");
    const Var i("i");
    columns = {0, vectors_in(width, k.lanes()) * k.lanes()};
    values(x, i) = Halide::strict_float(stored(x, i) * k.scalar(k.args.factor));
  }

  Halide::Range rows, columns;
  Expr stride;
  Func values{"values"};
};

}  // namespace

void quantise(Kernel<abi::QuantiseArgs>& k, dsl::DType type, Arithmetic arithmetic) {
  const Source in(k, type);
  const Expr zero_point =
      select(k.scalar(k.args.is_query) != 0, k.target().zero_point(arithmetic), 0);
  const dsl::Operand operand =
      dsl::score_operand(arithmetic, in.values, in.columns.extent, zero_point, k.lanes());
  if (arithmetic == Arithmetic::i8) {
    k.compute(vectorized(operand.values, k.lanes(), rows_at_once(k)),
              k.tile(k.args.spare, {in.columns.extent}), {in.columns, in.rows});
  }
  if (is_integer(arithmetic)) {
    const Memory scales = k.tile(k.args.scales);
    find_ranges(k, operand, in.rows, rows_at_once(k), scales, k.tile(k.args.inverses));
    k.compute(vectorized(operand.step, k.lanes()), scales, {in.rows});
  }
  k.compute(vectorized(operand.elements, k.lanes(), rows_at_once(k)),
            k.tile(k.args.words, {in.stride * per_word(arithmetic)}, dsl::element_type(arithmetic)),
            {in.columns, in.rows});
}

// Each lane packs its own component of a few rows, so nothing moves between lanes.
void interleave(Kernel<abi::QuantiseArgs>& k, dsl::DType type, Arithmetic arithmetic) {
  const Source in(k, type);
  const dsl::Operand operand = dsl::value_operand(arithmetic, in.values, in.columns.extent);
  if (is_integer(arithmetic)) {
    find_ranges(k, operand, in.rows, rows_at_once(k), k.tile(k.args.scales),
                k.tile(k.args.inverses));
  }
  k.compute(vectorized(operand.across, k.lanes(), rows_at_once(k) / per_word(arithmetic)),
            k.tile(k.args.words, {in.stride}, dsl::word_type(arithmetic)),
            {in.columns, {0, in.rows.extent / per_word(arithmetic)}});
}

void transpose(Kernel<abi::TransposeArgs>& k, Arithmetic arithmetic) {
  const Expr depth = k.scalar(k.args.depth);
  const Expr count = k.scalar(k.args.count);
  const Expr padded_depth = vectors_in(depth, k.lanes()) * k.lanes();
  const Halide::Type word = dsl::word_type(arithmetic);
  const Memory strips = k.tile(k.args.strips, {k.lanes(), padded_depth * k.lanes()}, word);
  store_in_strips(k, k.tile(k.args.words, {abi::odd_lines(depth)}, word), strips, padded_depth,
                  count);
  const int zero_point = k.target().zero_point(arithmetic);
  if (zero_point == 0) return;
  const dsl::KeyOffsets offsets(from_strips(k, strips), depth, zero_point);
  const Var j = offsets.result.args()[0];
  Func total = offsets.sum.total;
  total.compute_at(vectorized(offsets.result, k.lanes()), j).vectorize(j).update().vectorize(j);
  k.compute(offsets.result, k.tile(k.args.offsets), {{0, count * k.lanes()}});
}

void quantise_weights(Kernel<abi::QuantiseWeightsArgs>& k, Arithmetic arithmetic) {
  const Expr keys = k.scalar(k.args.vectors) * k.lanes();
  const Memory weights = score_tile(k, k.args.weights);
  const Memory ranges = k.tile(k.args.value_ranges);
  const Memory scales = k.tile(k.args.scales);
  const Memory inverses = k.tile(k.args.inverses);
  const Memory words = k.tile(k.args.words, {abi::weight_stride(arithmetic) * per_word(arithmetic)},
                              dsl::element_type(arithmetic));
  for (const Span& rows : cover(k.scalar(k.args.rows), rows_at_once(k), {4, 1})) {
    const dsl::Attention a(
        {.arithmetic = arithmetic, .zero_point = k.target().zero_point(arithmetic), .keys = keys});
    const dsl::Operand& operand = a.rounded_weights;
    k.given(a.kept_weights, weights);
    k.given(a.value_scale, is_integer(arithmetic) ? ranges : ones());
    if (is_integer(arithmetic)) {
      find_ranges(k, operand, rows.range(), rows.step, scales, inverses);
      k.compute(vectorized(operand.step, rows.step), scales, {rows.range()});
    }
    k.compute(vectorized(operand.elements, k.lanes(), rows.step), words, {{0, keys}, rows.range()});
  }
}

}  // namespace attnc::compiler::cpu
