// How the products find their operands in the kernel ABI's arguments.
#pragma once

#include "compiler/cpu/builder/kernel_builder.h"
#include "compiler/cpu/builder/tiling.h"
#include "dsl/algorithm/attention.h"
#include "dsl/algorithm/blocks.h"

namespace attnc::compiler::cpu {

/// Where the codes of a quantised row are, read as elements of `bytes` each, and where its scales
/// are.
Location::Blocks codes_in(dsl::DType type, int bytes);
Location::Blocks scales_in(dsl::DType type);

/// (x, row) in f32, of a row table. A row of i8 is without its scale.
Func stored_rows(KernelBuilder& k, RowTable rows, dsl::DType type, const Expr& width);

/// Likewise, but `scales` has one for each row of i8.
Func widened_rows(KernelBuilder& k, RowTable rows, const float* const& scales, dsl::DType type,
                  const Expr& width);

/// (d, x) of a matrix stored in strips: [x / lanes][d][x % lanes].
Func from_strips(KernelBuilder& k, const Func& strips);
Func from_strips(KernelBuilder& k, const void* const& member, const Expr& depth, Halide::Type type);

/// Stores `count` strips of `rows(d, x)`.
void store_in_strips(KernelBuilder& k, const Func& rows, const Memory& strips, const Expr& depth,
                     const Expr& count);

/// The sizes of a product that sums over a head's `dim` components.
struct Depth {
  Depth(const KernelBuilder& k, const Expr& dim, Arithmetic arithmetic);

  Expr terms;      ///< That are summed, with zeros to fill the last stride.
  Expr words;      ///< In a staged row.
  Expr in_strips;  ///< Those, padded to whole vectors.
};

/// A head dimension that the kernel is specialised by, or else the argument that gives it.
Expr constant_or(KernelBuilder& k, int dim, const int32_t& member);

/// A tile of scores, the short schedule's, and all of one that has these rows and vectors.
Memory score_tile(KernelBuilder& k, const float* const& member);
Memory short_tile(KernelBuilder& k, const float* const& member);
Region whole_tile(KernelBuilder& k, const int32_t& rows, const int32_t& vectors);

/// The key scales of a cache that is not quantised.
Func ones();

/// What the prefill and decode schedules of Q K^T have in common.
struct ScoreOperands {
  ScoreOperands(Kernel<abi::ScoreArgs>& k, const Expr& words, Arithmetic arithmetic);

  Expr rows, vectors;
  Memory queries, scores;
};

/// Likewise for P V.
struct WeightedSumOperands {
  WeightedSumOperands(Kernel<abi::WeightedSumArgs>& k, const Expr& dim, Arithmetic arithmetic);

  /// Attention over `key_count` keys, with all but its last product given.
  dsl::Attention bind(KernelBuilder& k, const Expr& key_count, const Func& values) const;

  /// Ends a kernel whose product has left its totals in a tile that is shaped as the output is.
  void add_totals(KernelBuilder& k, const float* const& totals) const;

  Arithmetic arithmetic;
  Expr rows, keys, vectors;
  Memory weights, rescale, output;
};

}  // namespace attnc::compiler::cpu
