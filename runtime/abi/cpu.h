// The arguments of the CPU's kernels.
//
// A CPU kernel is a serial function of one argument struct. It neither allocates nor fails.
// It works on two kinds of memory:
//  - a *tile* is dense scratch of f32 or of words, whose rows are padded to whole vectors;
//  - a *row table* is an array of pointers to the rows of a caller's tensor. That is how 64-bit
//    strides, pages and broadcasts reach a kernel. Nothing past a row's width is touched.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "runtime/abi/arithmetic.h"
#include "runtime/abi/steps.h"
#include "runtime/abi/types.h"

namespace attnc::abi {

template <class Args>
using Kernel = int (*)(const Args*);
using Rows = const void* const*;

/// Products read a narrow panel of many rows. With an odd number of cache lines between them, the
/// rows spread over every cache set. A stride that is known also saves the kernels registers.
template <class Integer>
constexpr Integer odd_lines(const Integer& width) {
  return (((width + 15) / 32 * 2) + 1) * 16;
}

/// So few query rows for a key head do not repay staging, and so read the cache where it lies.
inline constexpr int kFewRows = 16;

inline constexpr int kMaxKeyBlock = 256;
inline constexpr int kScoreStride = odd_lines(kMaxKeyBlock);  ///< Of a tile of scores.

/// The short schedule has the queries in the lanes, so its tiles of scores are transposed. Where
/// its kernels take `rows` and `vectors`, those count keys and vectors of queries. They read and
/// write whole vectors of each table that has an entry for each query.
inline constexpr int kMaxShortRows = 64;
inline constexpr int kShortStride = odd_lines(kMaxShortRows);

/// Of a tile of weights as words along its rows.
constexpr int weight_stride(Arithmetic arithmetic) {
  return odd_lines(kMaxKeyBlock / per_word(arithmetic));
}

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

/// rows = tile / divisors, or zeros where the divisor is 0. The i8 kernel *writes* the divisors,
/// and the kernels of types in blocks take none.
struct NarrowArgs {
  const float* tile;
  float* divisors;
  Rows rows;
  int32_t stride, count, width;
  float limit = std::numeric_limits<float>::infinity();  ///< See dsl::weighted_mean.
};

/// words = factor * rows, in a narrow arithmetic. The table has `count` whole vectors of rows.
///
/// `quantise` makes queries or keys, as words along each row. `interleave` makes values, as words
/// across neighbouring rows. Only integers have `scales`: a step for each row, or a value's range.
struct QuantiseArgs {
  Rows rows;
  const float* row_scales;  ///< One for each row, of i8 only.
  void* words;
  float* scales;
  float *inverses, *spare;  ///< Scratch: one for each row, and a tile as large as the rows.
  float factor;
  int32_t stride, count, width, is_query;
};

/// Moves `count` vectors of rows, of `depth` words at a stride of odd_lines(depth), into strips
/// whose depth is padded to whole vectors. Only a zero point needs `offsets`.
struct TransposeArgs {
  const void* words;
  void* strips;
  int32_t* offsets;
  int32_t count, depth;
};

/// Turns a tile of weights into words along its rows. Only integers use the last three tables.
struct QuantiseWeightsArgs {
  const float* weights;
  void* words;
  const float* value_ranges;
  float *scales, *inverses;  ///< The step of each row, and scratch of the same size.
  int32_t rows, vectors;
};

/// Memory for a kernel to prefetch as it goes. It need not be readable.
///
/// Each of the schedule's streams has a list of chunks, and the lists are `stride` entries apart. A
/// chunk is 2^shift cache lines, and a step takes the next line of each list.
struct Lookahead {
  static constexpr int kMaxStreams = 4;
  static constexpr int kLine = 64;

  const uintptr_t* chunks;
  int32_t stride, shift;
  int32_t first, count;  ///< The steps that are this call's.
};

/// Scratch for the products that read a cache where it lies. They take queries and weights in f32,
/// and reorder or round those themselves. A *part* is a row's share of one block of components.
struct DecodeScratch {
  static constexpr int kKeyStride = 2 * odd_lines(kMaxKeyBlock / 2);

  float* tile;              ///< kBlock for each part. Only integers need the rest.
  void* words;              ///< kKeyStride 16-bit elements for each part.
  float *steps, *inverses;  ///< One for each part.
  int32_t* offsets;         ///< Likewise.
  uint16_t* scales;         ///< kKeyStride for each block.
  float* ranges;            ///< One for each key.
};

/// A row table whose rows are all `shift` bytes past where it points. So one table serves every
/// block of evenly spaced keys, and every head of the same pages.
struct ShiftedRows {
  Rows table;
  int64_t shift;
};

/// One side of a product: staged in scratch, or read in place through a row table. The table is
/// padded to whole vectors of keys, with rows of zeros.
struct Operand {
  const void* staged;
  ShiftedRows rows;
  const float* scales;     ///< One for each row, of integers only.
  const int32_t* offsets;  ///< Likewise, of staged keys against a zero point only.
  int32_t stride;          ///< Of the short schedule only, whose `staged` rows may lie anywhere.
};

/// scores = queries * keys^T. Queries and staged keys have `dim` padded to whole vectors, and the
/// queries a stride of odd_lines of their words. In the short schedule, the queries are in strips
/// and the keys are not padded.
struct ScoreArgs {
  const void* queries;
  const float* query_scales;  ///< One for each row, unless the arithmetic is f32.
  Operand keys;
  Lookahead ahead;
  float* scores;
  int32_t rows, vectors, dim;
  DecodeScratch scratch;
};

/// What a spec's expressions know of a sequence.
struct SequenceFacts {
  int32_t index, q_offset, q_length, kv_length;
};

/// Changes a tile of scores in place. The four tables and the slopes have an entry for each row.
struct AdjustArgs {
  float* scores;
  float* derivatives;  ///< Of each result by its score. Only the backward pass's kernel writes it.
  float* inputs;  ///< What the spec's score took as `s`. That kernel writes it if `keeps_inputs`.
  const int32_t *positions, *heads, *band_begins, *band_ends;
  const float *slopes, *mask_slopes;
  const float* bias;  ///< In the short schedule it is in strips, of the depth `bias_stride`.
  const void* params;
  const int32_t* keys;  ///< The position of each key. Only the kernel for chosen keys reads it.
  Steps steps;
  SequenceFacts sequence;
  int32_t bias_stride, rows, vectors, first_key, keeps_inputs;
};

enum Visibility : uint8_t { kHidden, kMixed, kVisible };

/// What the spec's mask makes of a box of positions, both ends included.
struct ClassifyArgs {
  const void* params;
  int32_t* visibility;
  SequenceFacts sequence;
  int32_t first_head, last_head, first_query, last_query, first_key, last_key, first_row, last_row;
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

/// Ranks a tile's keys, in the names of dsl/algorithm/omission.h.
struct RankArgs {
  static constexpr int kLimits = 4;

  const float *weights, *inverse_budgets, *limits;
  float *ranks, *costs;
  int32_t rows, vectors;
};

/// What a row's dropout decisions are hashed from.
using Stream = std::array<uint32_t, 2>;

/// kept = weights after dropout. They may be the same tile.
struct DropArgs {
  const float* weights;
  float* kept;
  const uint32_t* streams;  ///< A Stream for each row.
  float factor;
  int32_t threshold, rows, vectors, first_key;
};

/// output = rescale * output + weights * values. Staged values are padded with zeros to whole
/// vectors of keys, at a stride of odd_lines(dim). The short schedule pads only their rows.
struct WeightedSumArgs {
  void* weights;
  const float* weight_scales;  ///< One for each row, of integers only.
  Operand values;
  Lookahead ahead;
  const float* rescale;
  float* output;
  int32_t rows, keys, dim;
  DecodeScratch scratch;
};

/// Merges another partial result into (max, sum, values).
struct MergeArgs {
  float *max, *sum, *values;
  const float *other_max, *other_sum, *other_values;
  int32_t rows, vectors;
};

/// `from_logit` takes a logit in `max` to the maximum and sum of that one term, or of none for
/// -infinity. `to_logit` does the reverse, so it leaves the log-sum-exp in `max`.
struct RowArgs {
  float *max, *sum;
  int32_t rows, headroom;
};

/// Adds a tile to the statistics of its rows. `totals` would normalise the weights.
struct SummariseArgs {
  const float *weights, *totals;
  const int32_t* positions;
  float *entropy, *distance;
  int32_t rows, vectors, first_key;
};

/// A projection sums its depth a block at a time. In integers, each row of each block has a step.
inline constexpr int kMaxDepthBlock = 4096;

/// In a narrow arithmetic, a projection's rows are padded to whole *groups* of this many terms. i8
/// rotates each group.
inline constexpr int kDepthGroup = 64;

/// words = one block of some rows of a projection's input, or of its weights.
struct RoundArgs {
  Rows rows;
  void* words;
  float* steps;              ///< One for each row. Only integers use this and the scratch.
  float *ranges, *inverses;  ///< Scratch, one for each row.
  float* spare;              ///< Scratch, as large as the padded rows.
  int32_t stride, count, width, is_input;
};

/// output = prior + input * weights^T, with weights in strips: [strip][strip_depth][lanes].
/// There, bf16 weights are words of two. The input is `depth` words of the arithmetic, which in
/// integers is whole groups.
struct ProjectArgs {
  Rows input, prior, output;
  const float *input_steps, *weight_steps;  ///< One for each row and column, of integers only.
  const int32_t* offsets;                   ///< One for each column, against a zero point only.
  const void* weights;
  /// The same address, for each word's second half. LLVM cannot tell, so it loads the word again.
  /// If it kept the word in a register, it would spill accumulators.
  const void* weights_again = weights;
  Lookahead ahead;
  int32_t strip_depth, rows, depth, width;
};

/// Rotates `width` pairs of each row in place.
struct RotateArgs {
  Rows first, second, cos, sin;
  float* spare;  ///< A tile of scratch.
  int32_t stride, count, width;
};

/// Normalises `width` components of each row in place.
struct NormaliseArgs {
  Rows rows;
  const float* gains;  ///< Padded to whole vectors.
  float* spare;        ///< Scratch, one for each row.
  float epsilon;
  int32_t count, width;
};

/// Gates one token's outputs in place.
struct GateArgs {
  float* outputs;
  const float* logits;
  int32_t vectors;
};

// The backward pass, in the names of dsl/algorithm/gradient.h. Its staged rows have a stride of
// odd_lines(dim), and its totals are padded to whole vectors.

/// mean = the dot product of each row of the other two.
struct DeltaArgs {
  const float *output, *d_output;
  float* mean;
  int32_t rows, vectors;
};

/// total = rescale * total + the sum of each row of `terms`.
struct RunningDeltaArgs {
  const float *terms, *rescale;
  float* total;
  int32_t rows, vectors;
};

/// Replaces each row's sum by its share, the gradient of its log-sum-exp by D, and its sink by the
/// sink's gradient. The maximum and the sum include the sink.
struct RowGradientArgs {
  RowArgs row;
  const float* total;  ///< Of `running_delta`, or the mean of `delta`.
  float *delta, *sinks;
  int32_t is_mean;
};

/// Makes the weights and d_logits of a saved tile. `saved_max` is overwritten.
struct RestoreArgs {
  const float *saved_weights, *terms;
  float* saved_max;
  const float *peak, *share, *delta;
  float *weights, *d_logits;
  int32_t rows, vectors, headroom;
};

/// Turns logits into weights in place.
struct RecomputeWeightsArgs {
  float* logits;
  const float *peak, *share;
  int32_t rows, vectors;
};

/// The values are in strips.
struct LogitsArgs {
  const void *d_output, *values;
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

/// Writes what each pair of a tile adds to the gradient of the param that a site reads, and to
/// which of its elements. `at` is as the tile was adjusted, with its inputs kept.
struct ParamTermsArgs {
  AdjustArgs at;
  const float* d_logits;
  float* terms;
  int32_t* offsets;
  int32_t site;
};

/// total += tile * staged for the queries' gradient, and tile^T * staged for the others. Words run
/// along the sum, so `staged` is interleaved, and so is a tile that is transposed.
struct AccumulateArgs {
  const void *tile, *staged;
  float* total;
  int32_t rows, keys, dim;
};

}  // namespace attnc::abi
