// The table through which the runtime finds a library's kernels. With the other headers of this
// folder, it is all that generated code and the runtime know of each other. A release that changes
// any of them has a new kVersion.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "runtime/abi/cpu.h"
#include "runtime/abi/cuda.h"
#include "runtime/abi/target.h"
#include "runtime/abi/types.h"

namespace attnc::abi {

inline constexpr uint32_t kVersion = 7;

/// The part of an attention schedule that the runtime's loops carry out.
struct Blocking {
  int32_t key_block;  ///< Keys folded in at a time.
  int32_t tile_rows;  ///< Query rows scored at a time.
  int32_t edge_rows;  ///< The same, where the edge of the band crosses the block.
  int32_t item_rows;  ///< Most rows that share one pass over the keys.
  int32_t prefetch;   ///< Whether the next block is prefetched.
  int32_t streams;    ///< The lists that the products take their prefetches from.
  int32_t tuned;
  /// Prefill leaves to the short schedule a sequence with at most so many keys, or so many rows.
  int32_t short_keys, short_rows;
};

/// The two products of attention under one schedule. Null if they were not generated.
struct Products {
  Kernel<ScoreArgs> score;
  Kernel<WeightedSumArgs> weighted_sum;
  Blocking blocking;
  Arithmetic arithmetic;
};

/// The steps between the two products, for one layout of their tile.
struct TileSteps {
  Kernel<AdjustArgs> adjust;
  ByArithmetic<Kernel<SoftmaxArgs>> softmax;
  Kernel<DropArgs> drop;
};

/// The five products of the backward pass, likewise.
struct Backward {
  Kernel<ScoreArgs> score;
  Kernel<LogitsArgs> d_logits;
  Kernel<AccumulateArgs> d_query, d_key, d_value;
  Blocking blocking;
  Arithmetic arithmetic;
};

/// Its kernels that serve every head dimension.
struct BackwardSteps {
  Kernel<AdjustArgs> adjust;
  Kernel<DeltaArgs> delta;
  Kernel<RunningDeltaArgs> running_delta;
  Kernel<RowGradientArgs> row_gradients;
  Kernel<RestoreArgs> restore;
  ByArithmetic<Kernel<RecomputeWeightsArgs>> recompute_weights;
  Kernel<ChainArgs> d_scores;
  Kernel<ParamTermsArgs> param_terms;  ///< Null if there are no sites.
  const int32_t* sites;  ///< The param of each place where the spec's score reads a real one.
  int32_t site_count;
  int32_t steps_with_derivatives;  ///< The Step bits whose derivative is not 1.
};

struct HeadShape {
  int32_t dim, value_dim;  ///< 0 for the general kernels.
};

struct HeadKernels {
  ByArithmetic<Products> prefill;           ///< On staged keys and values, so for any type.
  std::array<Products, kTypeCount> decode;  ///< On a cache of each type, in place.
  ByArithmetic<Backward> backward;
};

inline constexpr int kMaxRowBlock = 384;

/// The part of the projection's schedule that the runtime's loops carry out.
struct ProjectionBlocking {
  int32_t tile_rows, tile_columns;  ///< The register tile, which blocks are multiples of.
  int32_t row_block, column_block, depth_block;
  int32_t prefetch;  ///< Whether the next block of weights is prefetched.
  int32_t tuned;
};

struct Projection {
  Kernel<ProjectArgs> project;
  ProjectionBlocking blocking;
};

/// What a narrow arithmetic needs besides its products.
struct Quantisers {
  std::array<Kernel<QuantiseArgs>, kTypeCount> quantise, interleave;
  std::array<Kernel<RoundArgs>, kTypeCount> round_rows;
  Kernel<TransposeArgs> transpose;
  Kernel<QuantiseWeightsArgs> quantise_weights;
};

struct TargetKernels {
  Target target;
  int32_t lanes;
  std::array<Kernel<WidenArgs>, kTypeCount> widen, pack;
  std::array<Kernel<NarrowArgs>, kTypeCount> narrow;
  Products short_products;  ///< In f32, for any head dimension.
  TileSteps steps, short_steps;
  Kernel<AdjustArgs> adjust_chosen;
  Kernel<ClassifyArgs> classify;  ///< Null if the spec has no mask.
  Kernel<ScanMaskArgs> scan_mask;
  ByArithmetic<Quantisers> quantisers;
  /// Decode on a quantised cache's own integers, for any head dimensions in whole blocks.
  ByArithmetic<std::array<Products, kTypeCount>> integer_decode;
  Kernel<RankArgs> rank;
  Kernel<MergeArgs> merge;
  Kernel<RowArgs> from_logit, to_logit;
  Kernel<SummariseArgs> summarise;
  Kernel<RotateArgs> rotate;
  Kernel<NormaliseArgs> normalise;
  Kernel<GateArgs> gate;
  std::array<Projection, kTypeCount> projection;  ///< In f32, by the type of the weights.
  ByArithmetic<Projection> narrow_projection;
  BackwardSteps backward;
  const HeadKernels* heads;  ///< In the order of the library's.
};

/// A log-sum-exp this large is a multiple of 1/64, so it gives a part's share no closer than 1%.
/// Under a mask of -1e9 it no longer tells a part of one key from a part of a million.
inline constexpr float kTooCoarse = 0x1p17f;
/// A part this far below another has a share that is below the precision of f32.
inline constexpr float kNegligibleGap = 17;

inline constexpr int kMaxParams = 64;

/// A field of the params struct: 4 bytes for a scalar, an Array otherwise.
struct Param {
  enum Kind : int32_t { kBoolean, kInteger, kReal };  // NOLINT(performance-enum-size)
  struct Array {
    /// The field of an array with one or two dimensions has room for only two extents.
    static constexpr size_t field_size(int rank) { return rank <= 2 ? 16 : sizeof(Array); }

    const void* data;
    std::array<int32_t, 4> shape;
  };

  const char* name;
  Kind kind;
  int32_t rank, offset;
};

}  // namespace attnc::abi

/// The kernel table, which a generated library exports as `<name>_library`.
struct attnc_library {
  uint32_t abi_version;  ///< Stays first in every version.
  uint32_t has_score;
  const char* name;
  uint32_t types, cache_types;  ///< A bit for each abi::Type.
  const attnc::abi::Param* params;
  const void* default_params;
  int32_t param_count, params_size;
  const attnc::abi::TargetKernels* targets;
  int64_t target_count;
  const attnc::abi::cuda::TargetKernels* cuda_targets;
  int64_t cuda_target_count;
  const attnc::abi::HeadShape* heads;
  int32_t head_count;
  int32_t reads_scores;  ///< Whether the spec has a score, or a mask that uses `s`.
};
