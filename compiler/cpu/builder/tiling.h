// The loop shapes that CPU kernels are made of.
#pragma once

#include <vector>

#include "compiler/cpu/builder/kernel_builder.h"
#include "compiler/schedule/cpu.h"
#include "dsl/algorithm/attention.h"

namespace attnc::compiler::cpu {

using abi::Arithmetic;

/// The name of the loop over the rows of tiles.
inline constexpr const char* kRowTile = "row_tile";

/// The names of the loop over the unrolled parts of a reduction, and of the loop inside each.
inline constexpr const char* kStride = "stride";
inline constexpr const char* kStep = "step";

/// Steps in a stride of a product that is bound by arithmetic. Fewer instructions for the loop
/// are worth up to a tenth on a core that is shared by two threads.
inline constexpr int kUnrolled = 4;

/// A run of whole tiles, each `step` long.
struct Span {
  Expr min, extent;
  int step;

  Halide::Range range(int unit = 1) const { return {min * unit, extent * unit}; }
};

/// Covers [0, total) with as many tiles of each size as fit, largest first, so that a ragged edge
/// gets a smaller tile and not padding. The sizes are `largest`, then those of `smaller` below it.
std::vector<Span> cover(const Expr& total, int largest, const std::vector<int>& smaller);

/// Likewise for the rows of a product.
std::vector<Span> cover_rows(const Expr& rows, int largest);

/// Likewise for decode, where each tile unpacks the cache again, and many groups have 3 or 7 heads.
std::vector<Span> cover_few_rows(const Expr& rows, int largest);

/// Likewise for the columns of a product. A constant remainder gets a tile of just its width.
std::vector<Span> cover_columns(const Expr& vectors, int largest);

/// How wide a tile can be that has fewer `rows` than `tile`, and so registers to spare.
int widened_for(RegisterTile tile, int rows);

/// A part of a product's result that one register tile covers.
struct Patch {
  RegisterTile tile;
  Region region;
};

/// Covers `rows` x `vectors` with the largest tile, and its edges with smaller ones.
std::vector<Patch> cover_product(const Expr& rows, const Expr& vectors, RegisterTile largest,
                                 int lanes);

/// Likewise, but a narrower tile is taller, up to `most_rows`, so that it has as many sums. This
/// suits a product whose rows may be only a few vectors wide.
std::vector<Patch> cover_any_width(const Expr& rows, const Expr& vectors, RegisterTile largest,
                                   int lanes, int most_rows);

/// Whichever of those two suits a product that is as wide as a head, whose dimension may be known.
std::vector<Patch> cover_head(const Expr& rows, const Expr& vectors, RegisterTile largest,
                              int lanes);

/// kUnrolled, unless that many words have more terms than a vector has lanes.
int steps_in_stride(const KernelBuilder& k, Arithmetic arithmetic);

/// Staged operands are padded with zeros to whole vectors, so a reduction needs no tail.
Expr whole_strides(const KernelBuilder& k, const Expr& terms, Arithmetic arithmetic);

/// How many vectors hold `width` values.
Expr vectors_in(const Expr& width, int lanes);

/// `f` with its two indices exchanged. They keep their names.
Func transposed(const Func& f);

/// Whole vectors along the first index of `f`.
Func vectorized(Func f, int lanes);

/// Likewise for `f(x, i)`, with `rows` rows in each step along x. Rows are often only a few vectors
/// long, and a loop for each would cost as much as its work.
Func vectorized(Func f, int lanes, int rows);

/// How many rows a pass over a tile takes at once, if it has that many.
int rows_at_once(const KernelBuilder& k);

/// Stores `value`, an expression in `i`, for each of `rows` rows.
void store_each_row(KernelBuilder& k, const Expr& rows, const Halide::Var& i, const Expr& value,
                    const Memory& destination);

/// `out(x, i)` is a function of `sum(x, i) = sum over r of left(r, i) * right(r, x)`. Each step of
/// r loads a few vectors of `right` and multiplies them by a broadcast of `left` for each row. The
/// loop over r is `kStride`, which takes `unrolled` steps at a time.
void schedule_outer_product(Func out, dsl::Reduction sum, RegisterTile tile, int lanes,
                            int unrolled = kUnrolled);

/// Runs the reduction `sum` in the vector lanes, for all of the tile `at` of `out` together, and
/// then folds the lanes of the whole tile with one tree of shuffles. Returns the lane-wise sums,
/// whose loop over whole vectors is `step`.
Func schedule_lane_reduction(const Func& out, const Halide::Var& at, dsl::Reduction sum, int lanes,
                             const Halide::RVar& step = Halide::RVar("step"));

/// Likewise for `out(i)`, a function of a sum along row i, `rows` at a time.
Func reduced_by_rows(Func out, const dsl::Reduction& sum, int rows, int lanes);

/// Finds the range of each of `rows`, `height` at a time, and from it the inverse of its step.
void find_ranges(KernelBuilder& k, const dsl::Operand& operand, const Halide::Range& rows,
                 int height, const Memory& ranges, const Memory& inverses);

}  // namespace attnc::compiler::cpu
