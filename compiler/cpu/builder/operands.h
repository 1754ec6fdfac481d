// How the products find their operands in the kernel ABI's arguments.
#pragma once

#include "compiler/cpu/builder/kernel_builder.h"
#include "compiler/cpu/builder/tiling.h"
#include "dsl/algorithm/attention.h"

namespace attnc::compiler::cpu {

/// (d, x) in f32, of a matrix stored in strips: [x / lanes][d][x % lanes].
Func from_strips(KernelBuilder& k, const void* const& member, const Expr& depth, dsl::DType type);

/// A head dimension that the kernel is specialised by, or else the argument that gives it.
Expr constant_or(KernelBuilder& k, int dim, const int32_t& member);

/// A tile of scores, and all of one that has these rows and vectors.
Memory score_tile(KernelBuilder& k, const float* const& member);
Region whole_tile(KernelBuilder& k, const int32_t& rows, const int32_t& vectors);

/// The key scales of a cache that is not quantised.
Func ones();

/// What the prefill and decode schedules of Q K^T have in common.
struct ScoreOperands {
  ScoreOperands(Kernel<abi::ScoreArgs>& k, const Expr& padded_dim);

  Expr rows, vectors;
  Memory queries, scores;
};

/// Likewise for P V.
struct WeightedSumOperands {
  WeightedSumOperands(Kernel<abi::WeightedSumArgs>& k, const Expr& dim);

  /// Attention over `key_count` keys, with all but its last product given.
  dsl::Attention bind(KernelBuilder& k, const Expr& key_count, const Func& values) const;

  Expr rows, keys, vectors;
  Memory weights, rescale, output;
};

}  // namespace attnc::compiler::cpu
