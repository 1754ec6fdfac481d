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
  int32_t first_tile;
  int32_t sound;  ///< If not, it has no keys and its results are NaN.
};

/// Of `resolve`, `attend` and `merge`.
///
/// The heads of a group share their keys, so a *row* is a query of one head: query-major, and
/// counted within a sequence and a group. A block takes one tile of rows and one split of the keys.
struct AttendArgs {
  View q, k, v, out, lse, mask, k_scales, v_scales;
  Address q_starts, kv_starts, kv_lengths, q_offsets, page_table, slopes, sinks;

  // The workspace.
  Address sequences;  ///< Sequence[batch]. 0 if there are no lists, and all are alike.
  Address owners;     ///< int32[tiles]: each tile's sequence. 0 unless the queries are ragged.
  Address partials;   ///< [block][split][tile_rows]: value_dim values, the maximum and the sum.

  int64_t left, right;  ///< How far a query sees.
  Steps steps;          ///< The spec's own steps and the band are taken without being listed.
  float query_factor;   ///< A scale that the plain kernel folds into the queries.
  float temperature;    ///< A scale that tensor-core kernels fold into their exponentials.
  float limit;          ///< The largest finite value of the values' type.
  int32_t headroom;
  int32_t type, cache_type, mask_type;  ///< abi::Type
  int32_t dim, value_dim;
  int32_t batch, kv_heads, group;
  int32_t q_length, kv_length;  ///< Of the tensors, or for pages what a sequence's table can hold.
  int32_t q_offset, has_q_offset;
  int32_t covers_all;  ///< Whether q_starts must run from the first row to the last.
  int32_t mask_rows, mask_columns, mask_stride;
  int32_t page_shift, pages, pages_per_sequence;
  int32_t tile_rows, tiles, splits;  ///< `tiles` is of the whole batch, for one key head.
};

/// output = input * weight^T + bias. Input and output are dense f32.
struct ProjectArgs {
  Address input, output, weight, bias;
  int64_t weight_row, weight_column, bias_column;
  int32_t weight_type, bias_type;
  int32_t rows, depth, width;
};

struct Kernel {
  const char* name;  ///< Null if it was not generated.
  const char* ptx;
  const void* cubin;  ///< Null if there was no ptxas.
  uint64_t hash;      ///< Of the PTX.
  int32_t threads, shared_bytes;
  int32_t rows, columns;  ///< What a block takes at a time. Attention's columns are keys.
  int32_t tuned;
  const Kernel* smaller;  ///< The default, if some GPUs have too little shared memory for this.
};

struct HeadKernels {
  Kernel plain;                           ///< From Halide, in f32, for any types and alignment.
  std::array<Kernel, 3> prefill, decode;  ///< On tensor cores, by abi::Type.
  std::array<Kernel, 3> groups;           ///< Likewise, prefill on the warp groups of sm_90a.
};

struct TargetKernels {
  Target target;  ///< Except for sm_90a, the PTX also runs on every later capability.
  Kernel resolve, merge, project;
  const HeadKernels* heads;  ///< In the order of the library's.
};

}  // namespace attnc::abi::cuda
