// All that generated code and the runtime know of each other. A release that changes it has a new
// kVersion.
//
// A CPU kernel is a serial function of one argument struct. It neither allocates nor fails.
// It works on two kinds of memory:
//  - a *tile* is dense f32 scratch, whose rows are padded to whole vectors;
//  - a *row table* is an array of pointers to the rows of a caller's tensor. That is how 64-bit
//    strides, pages and broadcasts reach a kernel. Nothing past a row's width is touched.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include "runtime/abi/cuda.h"

namespace attnc::abi {

inline constexpr uint32_t kVersion = 3;

/// Ordered so that a later x86 target is preferred.
// NOLINTNEXTLINE(performance-enum-size)
enum class Target : int32_t { x86_64, avx2, avx512, arm64, sm_80, sm_90 };
inline constexpr std::array kTargetNames = {"x86-64", "avx2", "avx512", "arm64", "sm_80", "sm_90"};

constexpr std::string_view name_of(Target target) {
  return kTargetNames.at(static_cast<size_t>(target));
}

/// Whether this CPU has a target's instructions, and the system saves its registers.
inline bool can_run(Target target) {
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2");
  switch (target) {
    case Target::x86_64: return true;
    case Target::avx2: return avx2;
    case Target::avx512:
      return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    default: return false;
  }
#else
  return target == Target::arm64;
#endif
}

/// Indexes the arrays of kernels below.
enum Type : uint8_t { kF32, kF16, kBF16, kI8, kBool, kTypeCount };

/// The largest finite value of a floating type. An i8 row times its scale is an f32.
constexpr float largest_finite(Type type) {
  if (type == kF16) return 0x1.FFCp15f;
  return type == kBF16 ? 0x1.FEp127f : std::numeric_limits<float>::max();
}

template <class Args>
using Kernel = int (*)(const Args*);
using Rows = const void* const*;

/// Products read a narrow panel of many rows. With an odd number of cache lines between them, the
/// rows spread over every cache set. A stride that is known also saves the kernels registers.
template <class Integer>
constexpr Integer odd_lines(const Integer& width) {
  return (((width + 15) / 32 * 2) + 1) * 16;
}

inline constexpr int kMaxKeyBlock = 256;
inline constexpr int kScoreStride = odd_lines(kMaxKeyBlock);  ///< Of every tile of scores.

/// tile = factor * rows, with zeros from `width` to the end of the last vector.
///
/// `pack` takes the same arguments but transposes: it writes strips of one vector of rows each,
/// laid out [strip][stride][lanes], and `count` is whole vectors.
struct WidenArgs {
  Rows rows;
  const float* scales;  ///< One for each row, of i8 only.
  float* tile;
  float factor;
  int32_t stride, count, width;
};

/// rows = tile / divisors, or zeros where the divisor is 0. The i8 kernel *writes* the divisors.
struct NarrowArgs {
  const float* tile;
  float* divisors;
  Rows rows;
  int32_t stride, count, width;
  float limit = std::numeric_limits<float>::infinity();  ///< See dsl::weighted_mean.
};

/// Memory for a kernel to prefetch as it goes, in order. It need not be readable.
struct Lookahead {
  static constexpr int kProbes = 4;

  const uintptr_t* chunks;  ///< Each is prefetched at kProbes addresses, `pitch` bytes apart.
  int32_t count, pitch;
};

/// One side of a product: staged in scratch, or read in place through a row table. The table is
/// padded to whole vectors of keys, with rows of zeros.
struct Operand {
  const float* staged;
  Rows rows;
  const float* scales;  ///< One for each row, of i8 only.
};

/// scores = queries * keys^T. Queries and staged keys have `dim` padded to whole vectors, and the
/// queries a stride of odd_lines(dim).
struct ScoreArgs {
  const float* queries;
  Operand keys;
  Lookahead ahead;
  float* scores;
  int32_t rows, vectors, dim;
};

/// A bit for each step that `adjust` applies, in this order.
enum Step : uint8_t {
  kScale = 1,
  kSoftcap = 2,
  kMask = 4,
  kScore = 8,
  kAlibi = 16,
  kBias = 32,
  kBand = 64,
};

/// Changes a tile of scores in place. The four tables and `slopes` have an entry for each row.
struct AdjustArgs {
  float* scores;
  float* derivatives;  ///< Of each result by its score. Only the backward pass's kernel writes it.
  const int32_t *positions, *heads, *band_begins, *band_ends;
  const float* slopes;
  const float* bias;
  const void* params;
  float scale, softcap;
  int32_t steps, bias_stride, rows, vectors, batch, first_key;
};

enum Visibility : uint8_t { kHidden, kMixed, kVisible };

/// What the spec's mask makes of a box of positions, both ends included.
struct ClassifyArgs {
  const void* params;
  int32_t* visibility;
  int32_t batch, first_head, last_head, first_query, last_query, first_key, last_key;
};

enum MaskFlag : uint8_t { kSomeVisible = 1, kSomeNonZero = 2 };

/// The MaskFlag bits of each column of a tile of the dense mask.
struct ScanMaskArgs {
  const float* bias;
  int32_t* flags;
  int32_t stride, rows, vectors;
};

/// Turns scores into weights in place, updates `max` and `sum`, and writes `rescale`.
struct SoftmaxArgs {
  float *scores, *max, *sum, *rescale;
  float* spare;  ///< Scratch, one for each row.
  int32_t rows, vectors, headroom;
};

/// What a row's dropout decisions are hashed from.
using Stream = std::array<uint32_t, 2>;

/// kept = weights after dropout. They may be the same tile.
struct DropArgs {
  const float* weights;
  float* kept;
  const Stream* streams;
  float factor;
  int32_t threshold, rows, vectors, first_key;
};

/// output = rescale * output + weights * values. Staged values are padded with zeros to whole
/// vectors of keys, at a stride of odd_lines(dim).
struct WeightedSumArgs {
  float* weights;
  Operand values;
  Lookahead ahead;
  const float* rescale;
  float* output;
  int32_t rows, keys, dim;
};

/// Merges another partial result into (max, sum, values).
struct MergeArgs {
  float *max, *sum, *values;
  const float *other_max, *other_sum, *other_values;
  int32_t rows, vectors;
};

/// Adds a tile to the statistics of its rows. `totals` would normalise the weights.
struct SummariseArgs {
  const float *weights, *totals;
  const int32_t* positions;
  float *entropy, *distance;
  int32_t rows, vectors, first_key;
};

/// output = prior + input * weights^T, with weights in strips: [strip][strip_depth][lanes].
struct ProjectArgs {
  Rows input, prior, output;
  const void* weights;
  int32_t strip_depth, rows, depth, width;
};

/// Rotates `width` pairs of each row in place.
struct RotateArgs {
  Rows first, second, cos, sin;
  float* spare;  ///< A tile of scratch.
  int32_t stride, count, width;
};

// The backward pass, in the names of dsl/algorithm/gradient.h. Its staged rows have a stride of
// odd_lines(dim), and its totals are padded to whole vectors.

/// `delta` holds the gradient of the log-sum-exp, and is replaced.
struct DeltaArgs {
  const float *output, *d_output;
  float* delta;
  int32_t rows, vectors;
};

/// total = rescale * total + the sum of each row of `terms`.
struct RunningDeltaArgs {
  const float *terms, *rescale;
  float* total;
  int32_t rows, vectors;
};

/// Turns logits into weights in place.
struct RecomputeWeightsArgs {
  float* logits;
  const float *peak, *share;
  int32_t rows, vectors;
};

/// The values are in strips.
struct LogitsArgs {
  const float *d_output, *values;
  Lookahead ahead;
  const float *weights, *kept_weights, *delta;
  float* d_logits;
  int32_t rows, vectors, dim;
};

/// Turns d_logits into d_scores in place.
struct ChainArgs {
  float* d_logits;
  const float* derivatives;
  int32_t rows, vectors;
};

/// total += tile * staged for the queries' gradient, and tile^T * staged for the others.
struct AccumulateArgs {
  const float *tile, *staged;
  float* total;
  int32_t rows, keys, dim;
};

/// The part of an attention schedule that the runtime's loops carry out.
struct Blocking {
  int32_t key_block;  ///< Keys folded in at a time.
  int32_t tile_rows;  ///< Query rows scored at a time.
  int32_t edge_rows;  ///< The same, where the edge of the band crosses the block.
  int32_t item_rows;  ///< Most rows that share one pass over the keys.
  int32_t prefetch;   ///< Whether the next block is prefetched.
  int32_t tuned;
};

/// The two products of attention under one schedule. Null if they were not generated.
struct Products {
  Kernel<ScoreArgs> score;
  Kernel<WeightedSumArgs> weighted_sum;
  Blocking blocking;
};

/// The five products of the backward pass, likewise.
struct Backward {
  Kernel<ScoreArgs> score;
  Kernel<LogitsArgs> d_logits;
  Kernel<AccumulateArgs> d_query, d_key, d_value;
  Blocking blocking;
};

/// Its kernels that serve every head dimension.
struct BackwardSteps {
  Kernel<AdjustArgs> adjust;
  Kernel<DeltaArgs> delta;
  Kernel<RunningDeltaArgs> running_delta;
  Kernel<RecomputeWeightsArgs> recompute_weights;
  Kernel<ChainArgs> d_scores;
};

struct HeadShape {
  int32_t dim, value_dim;  ///< 0 for the general kernels.
};

struct HeadKernels {
  Products prefill;                         ///< On staged keys and values, so for any type.
  std::array<Products, kTypeCount> decode;  ///< On a cache of each type, in place.
  Backward backward;
};

inline constexpr int kMaxRowBlock = 384;

/// The part of the projection's schedule that the runtime's loops carry out.
struct ProjectionBlocking {
  int32_t tile_rows, tile_columns;  ///< The register tile, which blocks are multiples of.
  int32_t row_block, column_block, depth_block;
  int32_t tuned;
};

struct Projection {
  Kernel<ProjectArgs> project;
  ProjectionBlocking blocking;
};

struct TargetKernels {
  Target target;
  int32_t lanes;
  std::array<Kernel<WidenArgs>, kTypeCount> widen, pack;
  std::array<Kernel<NarrowArgs>, kTypeCount> narrow;
  Kernel<AdjustArgs> adjust;
  Kernel<ClassifyArgs> classify;  ///< Null if the spec has no mask.
  Kernel<ScanMaskArgs> scan_mask;
  Kernel<SoftmaxArgs> softmax;
  Kernel<DropArgs> drop;
  Kernel<MergeArgs> merge;
  Kernel<SummariseArgs> summarise;
  Kernel<RotateArgs> rotate;
  std::array<Projection, kTypeCount> projection;
  BackwardSteps backward;
  const HeadKernels* heads;  ///< In the order of the library's.
};

/// A field of the params struct: 4 bytes for a scalar, an Array otherwise.
struct Param {
  enum Kind : int32_t { kBoolean, kInteger, kReal };  // NOLINT(performance-enum-size)
  struct Array {
    const void* data;
    std::array<int32_t, 2> shape;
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
