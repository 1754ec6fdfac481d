#include "compiler/cuda/halide/cells.h"

namespace attnc::compiler::cuda {
namespace {

using abi::cuda::Cell;
using Halide::cast;

constexpr int kFractionBits = 23;

Expr largest_in(const Expr& cell) { return cell + int{offsetof(Cell, largest)}; }

/// Denormals have the scale of the smallest exponent.
Expr exponent_of(const Expr& magnitude) { return max(magnitude >> kFractionBits, 1); }

/// Rounds a magnitude to units in which `largest` has `precision` bits.
Expr in_units(const Expr& magnitude, const Expr& largest, const Expr& precision) {
  const Expr exponent = exponent_of(magnitude);
  const Expr significand = cast<uint64_t>(magnitude - ((exponent - 1) << kFractionBits));
  const Expr shift = min(exponent_of(largest) - exponent + cast<uint32_t>(62 - precision), 63);
  return cast<int64_t>((((significand << (62 - kFractionBits)) >> cast<uint64_t>(shift)) + 1) >> 1);
}

}  // namespace

// Most rows are a run of one cell, such as a scalar's or a bucket's of far keys. The terms of a
// row's first cell are therefore summed before they meet the other blocks'.
void add_to_cells(BlockBuilder& b, const Terms& terms, const Expr& is_adding,
                  const Expr& precision) {
  const Memory firsts = b.shared(terms.rows);
  const Halide::RDom k(0, terms.columns);
  b.barrier();
  b.fill(firsts, {terms.rows}, [&](const Expr& i) {
    return sum(
        select(terms.cells.read(k, i) == terms.cells.read(0, i), terms.values.read(k, i), 0.0f));
  });
  b.barrier();
  b.share(terms.columns, terms.rows, [&](const Expr& j, const Expr& i) {
    const Expr cell = BlockBuilder::at(terms.cells, j, i);
    const Expr bits = Halide::reinterpret<uint32_t>(
        select(j == 0, BlockBuilder::at(firsts, i), cell == BlockBuilder::at(terms.cells, 0, i),
               0.0f, BlockBuilder::at(terms.values, j, i)));
    const Expr magnitude = bits & 0x7FFFFFFF;
    const Expr largest = b.let(load(Halide::UInt(32), largest_in(cell)));
    b.when(!is_adding && magnitude > largest, [&] {
      b.update(largest_in(cell), magnitude, [](const Expr& x, const Expr& y) { return max(x, y); });
    });
    b.when(is_adding && magnitude > 0, [&] {
      const Expr units = in_units(magnitude, largest, precision);
      b.update(cell, select(bits == magnitude, units, -units), std::plus());
    });
  });
  b.barrier();
}

#define ARG(member) ATTNC_FIELD(b.values(), WriteSumsArgs, member)

Compiled write_sums(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::WriteSumsArgs), 256);
  const View to = ATTNC_VIEW(b.values(), WriteSumsArgs, to);
  const Expr first = b.values().block_x() * ARG(block_rows);
  const Expr has_cells = is_set(ARG(cells));
  const auto power_of_two = [](const Expr& biased) {
    return Halide::reinterpret<float>(cast<uint32_t>(biased) << kFractionBits);
  };
  b.share(ARG(columns), min(ARG(block_rows), ARG(all_rows) - first),
          [&](const Expr& x, const Expr& i) {
            const Expr pitch = cast<int64_t>(ARG(columns)) * int{sizeof(Cell)};
            const Expr cell = advance(advance(ARG(cells), first + i, pitch), x, int{sizeof(Cell)});
            const Expr total = cast<float>(load(Halide::Int(64), cell, has_cells));
            const Expr largest = load(Halide::UInt(32), largest_in(cell), has_cells);
            // A term that is not finite has the exponent of infinity, and so its sum is not finite
            // either.
            const Expr value = Halide::strict_float(
                (total * power_of_two(128 - ARG(precision)) * power_of_two(exponent_of(largest))) +
                zero_or_nan(largest <= 0x7F800000));
            b.store_as(ARG(type),
                       advance(to.at_flat(first + i, ARG(heads), ARG(rows)), x, size_of(ARG(type))),
                       value);
          });
  return b.finish(symbol);
}

Compiled find_spoilt(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::WriteSumsArgs), 256);
  const View tensor = ATTNC_VIEW(b.values(), WriteSumsArgs, to);
  const Expr first = b.values().block_x() * ARG(block_rows);
  b.share(
      ARG(columns), min(ARG(block_rows), ARG(all_rows) - first), [&](const Expr& x, const Expr& i) {
        const Expr row = tensor.at_flat(first + i, ARG(heads), ARG(rows));
        const Expr value = load_widened(ARG(type), kFloats, advance(row, x, size_of(ARG(type))));
        b.when(is_not_finite(value), [&] { b.store(ARG(cells), 1); });
      });
  return b.finish(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
