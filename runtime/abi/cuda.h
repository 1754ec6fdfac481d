// The CUDA half of the kernel ABI. Include runtime/abi/kernel_abi.h, whose version covers this too.
//
// A kernel's parameters are the 64-bit words of its argument struct, and then those of the spec's
// params. One on warp groups first takes tensor maps of k and v. Every address is on the device,
// and every stride counts bytes.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/abi/steps.h"
#include "runtime/abi/target.h"

namespace attnc::abi::cuda {

using Address = uint64_t;

/// Tensor cores are fed by copies of this many bytes, which must be aligned.
inline constexpr int kCopyBytes = 16;

/// The most that a spec's params struct can take.
inline constexpr int kMaxParamBytes = 1536;

/// The most blocks that share the keys of one tile.
inline constexpr int kMaxSplits = 128;

/// A split with fewer keys would save less time than merging it costs.
inline constexpr int kMinSplitKeys = 256;

/// The decode kernel takes sequences whose rows fit in this many of its tiles.
inline constexpr int kDecodeTiles = 2;

/// Its axes are the columns, rows, heads and batch. An axis of stride 0 has one entry. A box is
/// kBoxColumns of one block of keys, swizzled in 128 bytes.
struct alignas(128) TensorMap {
  std::array<uint64_t, 16> opaque;
};
inline constexpr int kBoxColumns = 64;

struct View {
  Address data;  ///< 0 if absent.
  int64_t batch, head, row;
};

/// What `resolve` makes of a sequence's entries in the caller's lists.
struct Sequence {
  int32_t q_start, q_length, kv_start, kv_length, q_offset;
  int32_t first_tile, first_key_tile;
  int32_t sound;               ///< If not, it has no keys and its results are NaN.
  int32_t splits, first_part;  ///< These are set only if the call has `part_tiles`.
};

/// What `scan_mask` finds in a tile of a dense mask.
struct MaskTile {
  uint8_t is_visible;  ///< Whether any key is.
  uint8_t is_biased;   ///< Whether any score changes.
};

/// Of `resolve`, `scan_mask`, `attend` and `merge`.
///
/// The heads of a group share their keys, so a *row* is a query of one head: query-major, and
/// counted within a sequence and a group. A *part* is one tile of rows with one split of its keys.
/// The first `part_blocks` blocks take a part each, and the rest take the tiles that are not split.
struct AttendArgs {
  View q, k, v, out, lse, mask, k_scales, v_scales;
  Address q_starts, kv_starts, kv_lengths, q_offsets, page_table, slopes, sinks;
  Address head_names;  ///< int32[heads]: what masks and specs call each head. 0: its index.

  // The workspace.
  Address sequences;   ///< Sequence[batch]. 0 if there are no lists, and all are alike.
  Address owners;      ///< int32[tiles]: each tile's sequence. 0 unless the queries are ragged.
  Address key_owners;  ///< int32[key_tiles]: likewise, for a kernel whose blocks take keys.
  Address part_tiles;  ///< int32[parts]: each part's tile. 0 if every tile has `splits` parts.
  Address partials;    ///< [key head][part][tile_rows]: value_dim values, the maximum and the sum.
  Address mask_tiles;  ///< MaskTile[key head][tile of rows][tile of keys]. 0 if it is not scanned.
  int32_t mask_tiles_per_head, mask_tiles_per_row;  ///< The first is 0 if the heads share a mask.

  uint64_t dropout_seed;
  float dropout_factor;
  int32_t dropout_threshold;  ///< As dsl::Dropout's. -1 drops nothing.

  int64_t left, right;  ///< How far a query sees.
  Steps steps;          ///< The spec's own steps and the band are taken without being listed.
  float query_factor;   ///< A scale that the plain kernel folds into the queries.
  float temperature;    ///< A scale that tensor-core kernels fold into their exponentials.
  float limit;          ///< The largest finite value of the values' type.
  int32_t headroom;
  // These follow from others. An argument, unlike a value computed from it, takes no register.
  float temperature_in_bits, real_headroom;
  float inverse_cap, cap_exponent;      ///< exp(2 score / cap) is 2^(score * cap_exponent).
  int32_t type, cache_type, mask_type;  ///< abi::Type
  int32_t dim, value_dim;
  int32_t batch, kv_heads, group;
  uint32_t inverse_group, group_shift;  ///< row / group is (row * inverse_group) >> group_shift.
  int32_t q_length, kv_length;  ///< Of the tensors, or for pages what a sequence's table can hold.
  int32_t q_offset, has_q_offset;
  int32_t covers_all;  ///< Whether q_starts must run from the first row to the last.
  int32_t mask_rows, mask_columns, mask_stride;
  int32_t mask_in_pairs;  ///< Whether one aligned load can read an even column and the next.
  int32_t page_shift;     ///< Without a table, the keys wrap around in one page of this size.
  int32_t pages, pages_per_sequence;
  int32_t tile_rows, tiles, parts;  ///< The counts are of the whole batch, for one key head.
  int32_t splits, part_blocks;
  int32_t tile_keys, key_tiles;
  /// A weight of 0 does not cancel a NaN. With this, a plain kernel leaves the hidden pairs out of
  /// its products. In the forward pass, it redoes only the tiles whose `out` is not finite.
  int32_t repairs;
};

/// What `d_rows` leaves for the other kernels of the backward pass. A key's weight is
/// exp(logit - peak) * share.
struct RowRecord {
  float peak, share, delta, d_sink;
};

/// A sum whose bits do not depend on the order of its terms. A first launch finds the largest
/// term, and a second adds them all as integers, in which that one has `precision` bits.
struct Cell {
  int64_t total;
  uint32_t largest;  ///< The bits of its magnitude.
};

/// Of `d_rows`, `d_queries`, `d_keys` and `d_sinks`.
struct GradientArgs {
  static constexpr int32_t kNothing = -2, kMask = -1;

  AttendArgs attend;
  View d_out, d_lse, d_q, d_k, d_v;
  View records;  ///< Its heads are key heads, with a RowRecord for each row.
  Address d_sinks;
  Address spoilt;  ///< The int32 that `find_spoilt` sets. A repair does nothing while it is 0.

  // Only the plain `d_queries` takes these.
  View cells;       ///< A Cell for each element of the mask, or of the param.
  int32_t summand;  ///< kNothing, kMask, or the index of a param.
  int32_t cell_stride, is_adding, precision;
};

/// Writes each Cell's sum to a tensor, or zeros if there are no cells. `find_spoilt` reads the
/// tensor instead, and sets the int32 at `cells` if an element is not finite.
struct WriteSumsArgs {
  View to;
  Address cells;
  int32_t type, precision;
  int32_t heads, rows, columns;
  int32_t all_rows, block_rows;  ///< These count across the batch and the heads.
};

/// Of `merge_results`, which is attnc_merge.
struct MergeArgs {
  static constexpr int kParts = 8;
  struct Part {
    View out, lse;
    int32_t type;
  };

  std::array<Part, kParts> parts;  ///< The last of them may be absent.
  Part whole;
  float limit;
  int32_t heads, rows, columns, all_rows;
};

/// A product on tensor cores takes its depth in runs of this length, or in halves of them.
inline constexpr int kDepthRun = 64;

/// output = input * weight^T + bias, on the rows and columns of the weight that the tables list.
struct ProjectArgs {
  Address input, output, weight, bias;
  Address weight_rows, weight_columns;  ///< int32[width] and int32[depth]. 0: all, in order.
  int64_t input_row, output_row, weight_row, weight_column, bias_column;
  int32_t input_type, output_type, weight_type, bias_type;
  int32_t rows, depth, width;
};

/// The tokens that a layer's cache has of one sequence. Those before `dropped` are overwritten.
struct Held {
  int32_t length, dropped;
  int32_t is_long;  ///< As for their Tokens. Others do not fit beside them.
};

/// Where a row of a layer's input belongs.
struct Token {
  int32_t sequence;  ///< -1 if the cache must not take it.
  int32_t index, position;
  int32_t is_long;  ///< Whether it takes the second row of PlaceArgs::turns.
};

/// `append` writes each Token, and counts the tokens into the cache. A block takes one sequence.
struct AppendArgs {
  Address starts, positions, tokens;
  Address held;        ///< Held[batch]. 0 without a cache.
  Address kv_lengths;  ///< int32[batch], for attention: -1 for a sequence that does not fit.
  int32_t batch, length;
  int32_t capacity, window;  ///< With a window that is not -1, the cache is a ring.
  int32_t replaces;          ///< Whether the cache first forgets what it holds.
  int32_t least, most;       ///< Bounds on the keys that a sequence may have.
  int32_t usual_positions;   ///< A sequence with a position from here on is long.
};

/// `place` normalises and rotates the heads of each token, and stores them where attention reads.
struct PlaceArgs {
  struct Part {
    View to, scales;
    Address from;   ///< f32 [token][heads][dim]
    Address gains;  ///< f32 [dim]. 0: it is not normalised.
    int32_t heads, type, rotates;
    int32_t in_cache;  ///< If not, the rows of `to` are those of `from`.
  };

  std::array<Part, 3> parts;
  Address tokens;
  Address turns;  ///< uint64[2][pairs]: each pair's angle for one position, in 2^-64 turns.
  int64_t from_row;
  int32_t dim, pairs, interleaved;
  int32_t index_mask;  ///< Takes a token's index to its row in the cache.
  float epsilon, magnitude;
};

/// `gate` multiplies attention's dense output by its heads' gates and the sigmoid of its logits.
struct GateArgs {
  Address outputs;
  Address gates, logits;  ///< Both are f32, and either may be 0.
  int32_t type, dim, width;
};

struct Kernel {
  const char* name;  ///< Null if it was not generated.
  const char* ptx;
  const void* cubin;  ///< Null if there was no ptxas.
  uint64_t hash;      ///< Of the PTX.
  int32_t threads, shared_bytes;
  int32_t rows, columns;  ///< What a block takes at a time. Attention's columns are keys.
  int32_t tuned;
  int32_t room;           ///< A GPU that gives a block less shared memory runs `smaller` instead.
  const Kernel* smaller;  ///< Null if `room` is 0.
};

/// The backward pass. A block of the first two takes a tile of rows, and of the others one of keys.
struct GradientKernels {
  Kernel d_rows, d_queries, d_keys;
  Kernel d_values;  ///< Only where the registers cannot hold them beside the keys' gradients.
};

struct HeadKernels {
  Kernel plain;                           ///< From Halide, in f32, for any types and alignment.
  std::array<Kernel, 3> prefill, decode;  ///< On tensor cores, by abi::Type.
  std::array<Kernel, 3> groups;           ///< Likewise, prefill on the warp groups of sm_90a.
  std::array<Kernel, 3> dropout;          ///< Likewise. The other three never drop a weight.
  GradientKernels plain_gradient;
  std::array<GradientKernels, 3> gradient;  ///< On tensor cores.
};

struct TargetKernels {
  Target target;    ///< Except for sm_90a, the PTX also runs on every later capability.
  bool spec_hides;  ///< Whether the spec's expressions may hide a key.
  Kernel resolve, scan_mask, merge, merge_results;
  Kernel d_sinks, write_sums, find_spoilt;
  Kernel project, append, place, gate;
  std::array<Kernel, 3> project_many, project_few;  ///< On tensor cores, by the count of rows.
  const HeadKernels* heads;                         ///< In the order of the library's.
};

}  // namespace attnc::abi::cuda
