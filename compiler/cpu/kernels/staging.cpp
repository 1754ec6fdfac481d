// The kernels that move rows between callers' tensors and f32 scratch.
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {
namespace {

using dsl::DType;
using Halide::Var;

constexpr int kRowsCopiedAtOnce = 4;

/// The source of `widen` and `pack`.
struct Widening {
  Widening(Kernel<abi::WidenArgs>& k, DType type)
      : count(k.scalar(k.args.count)), stride(k.scalar(k.args.stride)) {
    const Expr width = k.scalar(k.args.width);
    padded_width = vectors_in(width, k.lanes()) * k.lanes();
    const Var x("x");
    const Var i("i");
    const Func stored = widened_rows(k, k.args.rows, k.args.scales, type, width);
    values(x, i) = Halide::strict_float(stored(x, i) * k.scalar(k.args.factor));
  }

  Expr count, stride, padded_width;
  Func values{"values"};
};

/// Stores the scales and then the codes. Each finds a block's peak for itself, which is cheap.
void narrow_to_blocks(Kernel<abi::NarrowArgs>& k, DType type) {
  const Func values = k.tile(k.args.tile, {k.scalar(k.args.stride)});
  const Halide::Range blocks(0, k.scalar(k.args.width) / abi::kBlock);
  const Halide::Range rows(0, k.scalar(k.args.count));
  const auto by_block = [&](dsl::Quantised& q, Func& out, const Var& block) {
    q.step.compute_at(out, block);
    schedule_lane_reduction(out, block, q.peak, k.lanes());
    if (type == DType::q4_0) schedule_lane_reduction(out, block, q.first_peak, k.lanes());
    return out;
  };
  dsl::Quantised first(type, values);
  k.compute(by_block(first, first.scales, first.scales.args()[0]),
            k.rows(k.args.rows, Halide::UInt(16), scales_in(type)), {blocks, rows});
  dsl::Quantised second(type, values);
  const int bytes = dsl::code_bytes(type);
  k.compute(vectorized(by_block(second, second.codes, second.codes.args()[1]), k.lanes()),
            k.rows(k.args.rows, Halide::UInt(8), codes_in(type, 1), {bytes}),
            {{0, bytes}, blocks, rows});
}

}  // namespace

void widen(Kernel<abi::WidenArgs>& k, DType type) {
  const Widening in(k, type);
  const Var x("x");
  const Var i("i");
  const Memory tile = k.tile(k.args.tile, {in.stride});
  for (const Span& rows : cover(in.count, kRowsCopiedAtOnce, {1})) {
    const Func copy("copy");
    copy(x, i) = in.values(x, i);
    k.compute(vectorized(copy, k.lanes(), rows.step), tile, {{0, in.padded_width}, rows.range()});
  }
}

void pack(Kernel<abi::WidenArgs>& k, DType type) {
  const Widening in(k, type);
  store_in_strips(k, in.values, k.tile(k.args.tile, {k.lanes(), in.stride * k.lanes()}),
                  in.padded_width, in.count);
}

void narrow(Kernel<abi::NarrowArgs>& k, DType type) {
  if (is_blocked(type)) {
    narrow_to_blocks(k, type);
    return;
  }
  const Expr width = k.scalar(k.args.width);
  const Expr padded_width = vectors_in(width, k.lanes()) * k.lanes();
  const Halide::Range rows(0, k.scalar(k.args.count));
  const Memory divisors = k.tile(k.args.divisors);
  const Func values = k.tile(k.args.tile, {k.scalar(k.args.stride)});
  if (type == DType::i8) {
    const dsl::RowScale row(values, padded_width);
    schedule_lane_reduction(row.scale, row.scale.args()[0], {row.peak, row.x}, k.lanes());
    k.compute(row.scale, divisors, {rows});
  }
  const Var x("x");
  const Var i("i");
  const Expr limit = k.scalar(k.args.limit);
  const Memory out = k.rows(k.args.rows, dsl::storage_type(type), width);
  for (const Span& some : cover(rows.extent, kRowsCopiedAtOnce, {1})) {
    const Func stored("stored");
    stored(x, i) =
        dsl::narrow(dsl::normalize({.sum = divisors, .values = values}, limit)(x, i), type);
    k.compute(vectorized(stored, k.lanes(), some.step), out, {{0, padded_width}, some.range()});
  }
}

}  // namespace attnc::compiler::cpu
