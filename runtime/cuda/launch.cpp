#include "runtime/cuda/launch.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "runtime/base/tensor.h"

namespace attnc::runtime::cuda {
namespace {

// A split with fewer keys would save less time than merging it costs.
constexpr int64_t kMinSplitKeys = 256;

/// Returns how many blocks keep the GPU busy. To hide memory latency, each multiprocessor needs
/// eight warps in at least two blocks.
int64_t blocks_to_fill(const abi::cuda::Kernel& kernel, const Gpu& gpu) {
  return int64_t{gpu.multiprocessors} * std::max(2, 8 * 32 / kernel.threads);
}

/// The host cannot read the lengths, so this bound allows every sequence one partly filled tile.
int64_t ragged_tiles(const Extents& e, int64_t tile_rows) {
  return (e.q_length * e.group() / tile_rows) + e.sequences;
}

int64_t partial_floats(int64_t blocks, int64_t tile_rows, int64_t value_dim) {
  return blocks * tile_rows * (value_dim + 2);
}

/// Ragged tensors have a batch of 1, so every sequence's index leads to the same entry.
abi::cuda::View view_of(const attnc_tensor& tensor) {
  if (!is_present(tensor) || is_empty(tensor)) return {};
  const attnc_tensor t = broadcast(tensor);
  const int64_t size = element_size(t.dtype);
  return {address_of(t.data), t.strides[kBatch] * size, t.strides[kHead] * size,
          t.strides[kRow] * size};
}

void describe_mask(const attnc_tensor& mask, abi::cuda::AttendArgs& a) {
  a.mask_rows = a.mask_columns = std::numeric_limits<int32_t>::max();
  if (!is_present(mask)) return;
  if (!is_empty(mask)) a.steps.take(abi::kBias);
  a.mask = view_of(mask);
  a.mask_type = kernel_type(mask.dtype);
  a.mask_stride = i32(broadcast(mask).strides[kColumn] * element_size(mask.dtype));
  if (mask.shape[kRow] != 1) a.mask_rows = i32(mask.shape[kRow]);
  if (mask.shape[kColumn] != 1) a.mask_columns = i32(mask.shape[kColumn]);
}

bool encode(abi::cuda::TensorMap& map, const attnc_tensor& t, int keys) {
  const abi::cuda::View view = view_of(t);
  if (view.row <= 0 || view.head < 0 || view.batch < 0) return false;
  const auto extent = [&](int axis, int64_t stride) -> uint64_t {
    return stride == 0 ? 1 : t.shape[axis];
  };
  const auto pitch = [&](int64_t stride) -> uint64_t { return stride == 0 ? view.row : stride; };
  const std::array extents = {extent(kColumn, 1), extent(kRow, 1), extent(kHead, view.head),
                              extent(kBatch, view.batch)};
  const std::array strides = {pitch(view.row), pitch(view.head), pitch(view.batch)};
  const std::array<uint32_t, 4> box = {abi::cuda::kBoxColumns, static_cast<uint32_t>(keys), 1, 1};
  const std::array<uint32_t, 4> steps = {1, 1, 1, 1};
  const int result = driver().encode_tensor_map.attempt(
      &map, kUint16, box.size(), view.data, extents.data(), strides.data(), box.data(),
      steps.data(), /*interleave=*/0, kSwizzle128, kPromote128, /*fill=*/0);
  if (result != kInvalidValue) check(result, "cuTensorMapEncodeTiled");
  return result == 0;
}

}  // namespace

std::optional<TensorMaps> tensor_maps_of(const Problem& problem, const abi::cuda::Kernel& kernel) {
  const attnc_attention_args& a = problem.args;
  TensorMaps maps{};
  if (a.page_table || !encode(maps[0], a.k, kernel.columns) ||
      !encode(maps[1], a.v, kernel.columns))
    return std::nullopt;
  return maps;
}

Grid::Grid(const abi::cuda::Kernel& kernel, const Gpu& gpu, const Problem& problem)
    : tile_rows(kernel.rows) {
  constexpr int64_t kLimit = 2 * kMaxExtent;
  const Extents& e = problem.extents;
  const int64_t rows = e.q_length * e.group();
  const bool few_rows = rows <= kLimit;
  tiles = problem.args.q_starts ? ragged_tiles(e, tile_rows)
                                : e.sequences * ceil_div(std::min(rows, kLimit), tile_rows);
  if (!few_rows || tiles > kLimit / e.kv_heads) {
    unsupported(
        "on CUDA a call has at most {0} queries for a key head, and {0} tiles of {1} in "
        "all; divide it",
        kLimit, tile_rows);
  }
  blocks = tiles * e.kv_heads;
  splits = std::clamp<int64_t>(
      std::min(blocks_to_fill(kernel, gpu) / blocks, e.kv_length / kMinSplitKeys), 1,
      abi::cuda::kMaxSplits);
}

Needs Needs::exactly(const Problem& problem, const Grid& grid) {
  const attnc_attention_args& a = problem.args;
  const bool lists = a.q_starts || a.kv_starts || a.kv_lengths || a.q_offsets;
  const int64_t parts = grid.splits > 1 ? grid.blocks * grid.splits : 0;
  return {lists ? problem.extents.sequences : 0, a.q_starts ? grid.tiles : 0,
          partial_floats(parts, grid.tile_rows, problem.signature.value_dim)};
}

Needs Needs::at_most(const abi::cuda::Kernel& kernel, const Gpu& gpu, const Extents& largest,
                     int64_t value_dim) {
  const int64_t parts = largest.kv_length >= 2 * kMinSplitKeys ? blocks_to_fill(kernel, gpu) : 0;
  return {largest.sequences, ragged_tiles(largest, kernel.rows),
          partial_floats(parts, kernel.rows, value_dim)};
}

void Needs::include(const Needs& other) {
  sequences = std::max(sequences, other.sequences);
  owners = std::max(owners, other.owners);
  partials = std::max(partials, other.partials);
}

Scratch::Scratch(Arena& arena, const Needs& needs)
    : sequences(needs.sequences ? address_of(arena.take<abi::cuda::Sequence>(needs.sequences)) : 0),
      owners(needs.owners ? address_of(arena.take<int32_t>(needs.owners)) : 0),
      partials(needs.partials ? address_of(arena.take<float>(needs.partials)) : 0) {}

abi::cuda::AttendArgs arguments_of(const Problem& problem, const Grid& grid, const Scratch& scratch,
                                   bool tensor_cores, const attnc_library& library) {
  const attnc_attention_args& args = problem.args;
  const Extents& e = problem.extents;
  const float query_factor = tensor_cores ? 1 : problem.query_factor();
  abi::cuda::AttendArgs a = {
      .q = view_of(args.q),
      .k = view_of(args.k),
      .v = view_of(args.v),
      .out = view_of(args.out),
      .lse = view_of(args.lse),
      .k_scales = view_of(args.k_scales),
      .v_scales = view_of(args.v_scales),
      .q_starts = address_of(args.q_starts),
      .kv_starts = address_of(args.kv_starts),
      .kv_lengths = address_of(args.kv_lengths),
      .q_offsets = address_of(args.q_offsets),
      .page_table = address_of(args.page_table),
      .slopes = address_of(args.alibi_slopes),
      .sinks = address_of(args.sinks),
      .sequences = scratch.sequences,
      .owners = scratch.owners,
      .partials = scratch.partials,
      .left = problem.reach().left,
      .right = problem.reach().right,
      .steps = problem.steps(library, query_factor),
      .query_factor = query_factor,
      .temperature = 1,
      .limit = largest_finite(args.v.dtype),
      // f16 weights would underflow if they were scaled down, and f16 values cannot overflow f32.
      .headroom = tensor_cores && args.q.dtype == ATTNC_F16
                      ? 0
                      : i32(std::bit_width(static_cast<uint64_t>(e.kv_length))),
      .type = kernel_type(args.q.dtype),
      .cache_type = kernel_type(args.k.dtype),
      .dim = i32(problem.signature.dim),
      .value_dim = i32(problem.signature.value_dim),
      .batch = i32(e.sequences),
      .kv_heads = i32(e.kv_heads),
      .group = i32(e.group()),
      .q_length = i32(e.q_length),
      .kv_length = i32(e.kv_length),
      .q_offset = i32(args.q_offset),
      .has_q_offset = args.has_q_offset,
      .page_shift = args.page_table ? std::countr_zero<uint64_t>(args.k.shape[kRow]) : 30,
      .pages = i32(args.k.shape[kBatch]),
      .pages_per_sequence = i32(args.pages_per_sequence),
      .tile_rows = i32(grid.tile_rows),
      .tiles = i32(grid.tiles),
      .splits = i32(grid.splits),
  };
  describe_mask(args.mask, a);

  // Scaling commutes with the maximum only if it is positive, and if no later step reads a score.
  if (tensor_cores && !library.reads_scores && a.steps.taken == abi::kScale &&
      problem.scale >= 0x1p-30f && problem.scale <= 1) {
    a.temperature = problem.scale;
    a.steps = {};
  }
  return a;
}

}  // namespace attnc::runtime::cuda
