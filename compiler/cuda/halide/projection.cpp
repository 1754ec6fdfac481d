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
  using dsl::DType;
  const std::vector floats = {DType::f32, DType::f16, DType::bf16};
  BlockBuilder b(sizeof(abi::cuda::ProjectArgs), kThreads);
  const dsl::Projection p(abi::Arithmetic::f32, kDepth);
  const Expr first_row = b.values().block_x() * kRows;
  const Expr first_column = b.values().block_y() * kColumns;
  const Expr first_depth = b.values().variable();
  const auto element = [](const Expr& matrix, const Expr& width, const Expr& x, const Expr& i) {
    return advance(advance(matrix, i, Halide::cast<int64_t>(width) * 4), x, 4);
  };

  const Memory sums = b.shared(kColumns, kRows);
  const Memory input = b.shared(kDepth, kRows);
  const Memory weight = b.shared(kColumns, kDepth);
  b.given(p.prior, sums);
  b.given(p.input, input);
  b.given(p.weight, func_of([&](const Expr& d, const Expr& x) { return weight.read(x, d); }));

  b.fill(sums, {kColumns, kRows}, [&](const Expr& x, const Expr&) {
    return load_widened(ARG(bias_type), floats,
                        advance(ARG(bias), first_column + x, ARG(bias_column)),
                        ARG(bias) != Halide::cast<uint64_t>(0) && first_column + x < ARG(width));
  });
  b.loop(first_depth, 0, ARG(depth), kDepth, [&] {
    b.fill(input, {kDepth, kRows}, [&](const Expr& d, const Expr& i) {
      return load(Halide::Float(32),
                  element(ARG(input), ARG(depth), first_depth + d, first_row + i),
                  first_depth + d < ARG(depth) && first_row + i < ARG(rows));
    });
    const Func transposed = func_of([&](const Expr& x, const Expr& d) {
      const Expr row = advance(ARG(weight), first_column + x, ARG(weight_row));
      return load_widened(ARG(weight_type), floats,
                          advance(row, first_depth + d, ARG(weight_column)),
                          first_depth + d < ARG(depth) && first_column + x < ARG(width));
    });
    b.compute(b.spread_down(transposed), weight, {kColumns, kDepth});
    b.barrier();
    b.compute(b.spread_product(p.result, p.product, 4, 8), sums, {kColumns, kRows});
    b.barrier();
  });
  b.share(kRows * kColumns, [&](const Expr& n) {
    const Expr x = n % kColumns;
    const Expr i = n / kColumns;
    b.when(first_column + x < ARG(width) && first_row + i < ARG(rows), [&] {
      b.store(element(ARG(output), ARG(width), first_column + x, first_row + i),
              BlockBuilder::at(sums, x, i));
    });
  });
  return b.finish(symbol, kRows, kColumns);
}

#undef ARG

}  // namespace attnc::compiler::cuda
