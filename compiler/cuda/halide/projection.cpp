// The GPU schedule of the layer's product. Weights are read where they lie, with any strides.
#include "compiler/cuda/halide/block_builder.h"
#include "dsl/algorithm/layer.h"

namespace attnc::compiler::cuda {
namespace {

// Each thread computes 4 x 8 outputs. The operands and the sums take 35 KB of shared memory.
constexpr int kRows = 64;
constexpr int kColumns = 64;
constexpr int kDepth = 32;
constexpr int kThreads = 128;

#define ARG(member) ATTNC_FIELD(b.values(), ProjectArgs, member)

}  // namespace

Compiled project(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::ProjectArgs), kThreads);
  const dsl::Projection p(abi::Arithmetic::f32, kDepth);
  const Expr first_row = b.values().block_x() * kRows;
  const Expr first_column = b.values().block_y() * kColumns;
  const Expr first_depth = b.values().variable();
  const auto listed = [&](const Expr& table, const Expr& index, const Expr& count) {
    return look_up(table, min(index, count - 1), ARG(output));
  };
  const auto weight_row = [&](const Expr& x) {
    return listed(ARG(weight_rows), first_column + x, ARG(width));
  };

  const Memory sums = b.shared(kColumns, kRows);
  const Memory input = b.shared(kDepth, kRows);
  const Memory weight = b.shared(kColumns, kDepth);
  b.given(p.prior, sums);
  b.given(p.input, input);
  b.given(p.weight, func_of([&](const Expr& d, const Expr& x) { return weight.read(x, d); }));

  b.fill(sums, {kColumns, kRows}, [&](const Expr& x, const Expr&) {
    return load_widened(ARG(bias_type), kFloats,
                        advance(ARG(bias), weight_row(x), ARG(bias_column)), is_set(ARG(bias)));
  });
  b.barrier();
  b.loop(first_depth, 0, ARG(depth), kDepth, [&] {
    b.fill(input, {kDepth, kRows}, [&](const Expr& d, const Expr& i) {
      const Expr row = advance(ARG(input), first_row + i, ARG(input_row));
      return load_widened(ARG(input_type), kFloats,
                          advance(row, first_depth + d, size_of(ARG(input_type))),
                          first_depth + d < ARG(depth) && first_row + i < ARG(rows));
    });
    const Func transposed = func_of([&](const Expr& x, const Expr& d) {
      const Expr row = advance(ARG(weight), weight_row(x), ARG(weight_row));
      const Expr column = listed(ARG(weight_columns), first_depth + d, ARG(depth));
      return load_widened(ARG(weight_type), kFloats, advance(row, column, ARG(weight_column)),
                          first_depth + d < ARG(depth));
    });
    b.compute(b.spread_down(transposed), weight, {kColumns, kDepth});
    b.barrier();
    b.compute(b.spread_product(p.result, p.product, 4, 8), sums, {kColumns, kRows});
    b.barrier();
  });
  b.share(kColumns, min(ARG(rows) - first_row, kRows), [&](const Expr& x, const Expr& i) {
    const Expr row = advance(ARG(output), first_row + i, ARG(output_row));
    b.when(first_column + x < ARG(width), [&] {
      b.store_as(ARG(output_type), advance(row, first_column + x, size_of(ARG(output_type))),
                 BlockBuilder::at(sums, x, i));
    });
  });
  return b.finish(symbol, kRows, kColumns);
}

#undef ARG

}  // namespace attnc::compiler::cuda
