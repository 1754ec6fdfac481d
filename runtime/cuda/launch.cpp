#include "runtime/cuda/launch.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>

#include "runtime/base/tensor.h"

namespace attnc::runtime::cuda {
namespace {

// A mask with more tiles is not scanned, so that the workspace does not grow with every pair.
constexpr int64_t kMaxMaskTiles = int64_t{1} << 22;

// Sequences and tiles of up to this many rows are decode's. Their partial results are small.
constexpr int64_t kFewRows = 32;

// Each block of `resolve` reads every length, so the lengths of a larger batch are not balanced.
constexpr int64_t kMaxBalanced = 4096;

int64_t most_splits(int64_t keys) {
  return std::clamp<int64_t>(keys / abi::cuda::kMinSplitKeys, 1, abi::cuda::kMaxSplits);
}

int64_t even_splits(const Function& function, int64_t blocks, int64_t keys) {
  return std::clamp<int64_t>(function.resident_blocks / blocks, 1, most_splits(keys));
}

/// Returns how many parts the lengths are balanced over. With one for each head of each sequence,
/// no block reads much more than twice the mean length. Parts that fill the GPU four times over are
/// already short beside the whole call.
int64_t balanced_parts(const Function& attend, const Extents& e) {
  if (attend.kernel->rows > kFewRows) return 0;
  return std::clamp(e.sequences * e.kv_heads, attend.resident_blocks, 4 * attend.resident_blocks);
}

/// The host cannot read the lengths, so this bound allows every sequence one partly filled tile.
int64_t ragged_tiles(int64_t sequences, int64_t rows, int64_t tile_rows) {
  return (rows / tile_rows) + sequences;
}

template <class T>
Address take_if_any(Arena& arena, int64_t count) {
  return count == 0 ? 0 : address_of(arena.take<T>(count));
}

int64_t partial_floats(int64_t blocks, int64_t tile_rows, int64_t value_dim) {
  return blocks * tile_rows * (value_dim + 2);
}

void describe_mask(const attnc_tensor& mask, abi::cuda::AttendArgs& a) {
  a.mask_rows = a.mask_columns = std::numeric_limits<int32_t>::max();
  if (!is_present(mask)) return;
  if (!is_empty(mask)) a.steps.take(abi::kBias);
  a.mask = view_of(mask);
  a.mask_type = kernel_type(mask.dtype);
  a.mask_stride = i32(broadcast(mask).strides[kColumn] * element_size(mask.dtype));
  const int64_t size = element_size(mask.dtype);
  const bool is_even = (a.mask.data | a.mask.batch | a.mask.head | a.mask.row) % (2 * size) == 0;
  a.mask_in_pairs = a.mask_stride == size && is_even ? 1 : 0;
  if (mask.shape[kRow] != 1) a.mask_rows = i32(mask.shape[kRow]);
  if (mask.shape[kColumn] != 1) a.mask_columns = i32(mask.shape[kColumn]);
}

/// Moves the scale into the exponentials, where it is free. A positive scale commutes with the
/// maximum, with a mask that only hides, and with a soft cap that is divided by it.
void fold_scale(const Problem& problem, abi::cuda::AttendArgs& a) {
  const int32_t commuting =
      abi::kScale | abi::kSoftcap | (problem.args.mask.dtype == ATTNC_BOOL ? int{abi::kBias} : 0);
  float& cap = a.steps.arguments[abi::Steps::index_of(abi::kSoftcap)];
  const float scale = problem.scale;
  // The cap keeps to the range that a caller's must have.
  if ((a.steps.taken & ~commuting) != 0 || scale < 0x1p-30f || scale > 1 || cap / scale > 1e30f)
    return;
  a.temperature = scale;
  a.steps.taken &= ~abi::kScale;
  cap /= scale;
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

bool has_work(const Problem& problem) {
  return !is_empty(problem.args.q) && problem.extents.sequences > 0;
}

bool has_lists(const Problem& problem) {
  const attnc_attention_args& a = problem.args;
  return a.q_starts || a.kv_starts || a.kv_lengths || a.q_offsets;
}

bool may_hide_keys(const Problem& problem, const Device& device) {
  const attnc_attention_args& a = problem.args;
  const bool all_are_last = problem.extents.q_length == 1 && !a.has_q_offset && !a.q_offsets;
  return is_present(a.mask) || a.has_window || (a.causal && !all_are_last) ||
         device.kernels().spec_hides;
}

bool is_aligned(const attnc_tensor& tensor) {
  const abi::cuda::View view = view_of(tensor);
  return (view.data | view.batch | view.head | view.row) % abi::cuda::kCopyBytes == 0;
}

// A weight that dropout has scaled up must still fit the type.
bool suits_tensor_cores(const Problem& problem) {
  const attnc_attention_args& a = problem.args;
  return a.k.dtype == a.q.dtype && is_aligned(a.q) && is_aligned(a.k) && is_aligned(a.v) &&
         problem.dropout_factor() <= largest_finite(a.q.dtype);
}

// Ragged tensors have a batch of 1, so every sequence's index leads to the same entry.
abi::cuda::View view_of(const attnc_tensor& tensor) {
  if (!is_present(tensor) || is_empty(tensor)) return {};
  const attnc_tensor t = broadcast(tensor);
  const int64_t size = element_size(t.dtype);
  return {address_of(t.data), t.strides[kBatch] * size, t.strides[kHead] * size,
          t.strides[kRow] * size};
}

std::span<const std::byte> params_of(const Problem& problem, const attnc_library& library) {
  return {static_cast<const std::byte*>(problem.params(library)),
          static_cast<size_t>(library.params_size)};
}

std::optional<TensorMaps> tensor_maps_of(const Problem& problem, const abi::cuda::Kernel& kernel) {
  const attnc_attention_args& a = problem.args;
  TensorMaps maps{};
  if (a.page_table || !encode(maps[0], a.k, kernel.columns) ||
      !encode(maps[1], a.v, kernel.columns))
    return std::nullopt;
  return maps;
}

int64_t mean_rows(const Problem& problem) {
  const Extents& e = problem.extents;
  return e.q_length * e.group() / (problem.args.q_starts ? e.sequences : 1);
}

Grid::Grid(const abi::cuda::Kernel& kernel, const Problem& problem, Takes takes)
    : tile_rows(kernel.rows), tile_keys(kernel.columns) {
  constexpr int64_t kLimit = 2 * kMaxExtent;
  const Extents& e = problem.extents;
  const auto tiles_in = [&](int64_t rows, int64_t each, bool ragged) {
    const int64_t count = ragged ? ragged_tiles(e.sequences, rows, each)
                                 : e.sequences * ceil_div(std::min(rows, kLimit), each);
    if (rows > kLimit || count > kLimit / e.kv_heads) {
      unsupported(
          "on CUDA a call has at most {0} queries for a key head, and {0} tiles of {1} in "
          "all; divide it",
          kLimit, each);
    }
    return count;
  };
  tiles = tiles_in(e.q_length * e.group(), tile_rows, problem.args.q_starts);
  if (takes == Takes::keys) key_tiles = tiles_in(e.kv_length, tile_keys, problem.args.kv_starts);
  blocks = (takes == Takes::keys ? key_tiles : tiles) * e.kv_heads;

  const attnc_tensor& mask = problem.args.mask;
  if (!is_present(mask) || is_empty(mask) || mask.shape[kColumn] == 1 || e.kv_length == 0) return;
  const int64_t heads = view_of(mask).head == 0 ? 1 : e.kv_heads;
  const int64_t columns = ceil_div(std::min(mask.shape[kColumn], e.kv_length), tile_keys);
  if (heads * tiles > kMaxMaskTiles / columns) return;
  mask_heads = heads;
  mask_columns = columns;
}

Grid Grid::filling(const Function& attend, const Problem& problem) {
  const Extents& e = problem.extents;
  Grid grid(*attend.kernel, problem);
  if (most_splits(e.kv_length) == 1) return grid;
  const bool balances = (problem.args.kv_lengths || problem.args.kv_starts) &&
                        mean_rows(problem) <= kFewRows && e.sequences <= kMaxBalanced;
  if (const int64_t parts = balanced_parts(attend, e) / e.kv_heads; balances && parts > 1) {
    grid.parts = std::min(parts, grid.tiles * most_splits(e.kv_length));
  } else {
    grid.splits = even_splits(attend, grid.blocks, e.kv_length);
    if (grid.splits > 1) grid.parts = grid.tiles * grid.splits;
  }
  return grid;
}

Needs Needs::exactly(const Problem& problem, const Grid& grid) {
  const attnc_attention_args& a = problem.args;
  const Extents& e = problem.extents;
  return {.sequences = has_lists(problem) ? e.sequences : 0,
          .owners = a.q_starts ? grid.tiles : 0,
          .key_owners = a.kv_starts ? grid.key_tiles : 0,
          .part_tiles = grid.splits == 1 ? grid.parts : 0,
          .partials =
              partial_floats(grid.parts * e.kv_heads, grid.tile_rows, problem.signature.value_dim),
          .mask_tiles = grid.mask_heads * grid.tiles * grid.mask_columns};
}

Needs Needs::at_most(const abi::cuda::Kernel& kernel, const Extents& largest, Takes takes) {
  const int64_t rows = largest.q_length * largest.group();
  int64_t mask_tiles = 1;
  for (const int64_t factor : {largest.sequences, (rows / kernel.rows) + 1, largest.kv_heads,
                               ceil_div(largest.kv_length, kernel.columns)}) {
    mask_tiles = std::min(mask_tiles * std::min(factor, kMaxMaskTiles), kMaxMaskTiles);
  }
  return {.sequences = largest.sequences,
          .owners = ragged_tiles(largest.sequences, rows, kernel.rows),
          .key_owners = takes == Takes::keys
                            ? ragged_tiles(largest.sequences, largest.kv_length, kernel.columns)
                            : 0,
          .mask_tiles = mask_tiles};
}

Needs Needs::for_splits(const Function& attend, const Extents& largest, int64_t value_dim) {
  if (most_splits(largest.kv_length) == 1) return {};
  const int64_t parts = std::max(attend.resident_blocks, balanced_parts(attend, largest));
  return {.part_tiles = parts, .partials = partial_floats(parts, attend.kernel->rows, value_dim)};
}

void Needs::include(const Needs& other) {
  for (const auto part : {&Needs::sequences, &Needs::owners, &Needs::key_owners, &Needs::part_tiles,
                          &Needs::partials, &Needs::mask_tiles})
    this->*part = std::max(this->*part, other.*part);
}

Scratch::Scratch(Arena& arena, const Needs& needs)
    : sequences(take_if_any<abi::cuda::Sequence>(arena, needs.sequences)),
      owners(take_if_any<int32_t>(arena, needs.owners)),
      key_owners(take_if_any<int32_t>(arena, needs.key_owners)),
      part_tiles(take_if_any<int32_t>(arena, needs.part_tiles)),
      partials(take_if_any<float>(arena, needs.partials)),
      mask_tiles(take_if_any<abi::cuda::MaskTile>(arena, needs.mask_tiles)) {}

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
      .key_owners = scratch.key_owners,
      .part_tiles = scratch.part_tiles,
      .partials = scratch.partials,
      .mask_tiles = scratch.mask_tiles,
      .mask_tiles_per_head = grid.mask_heads > 1 ? i32(grid.tiles * grid.mask_columns) : 0,
      .mask_tiles_per_row = i32(grid.mask_columns),
      .dropout_seed = args.dropout_seed,
      .dropout_factor = problem.dropout_factor(),
      .dropout_threshold = problem.dropout_threshold(),
      .left = problem.reach().left,
      .right = problem.reach().right,
      .steps = problem.steps(library, query_factor),
      .query_factor = query_factor,
      .temperature = 1,
      .limit = problem.output_limit(),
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
      .parts = i32(grid.parts),
      .splits = i32(grid.splits),
      .part_blocks = i32(grid.parts * e.kv_heads),
      .tile_keys = i32(grid.tile_keys),
      .key_tiles = i32(grid.key_tiles),
      .repairs = grid.repairs ? 1 : 0,
  };
  describe_mask(args.mask, a);
  // By Granlund and Montgomery's theorem, this is exact for every row below 2^31.
  a.group_shift = 31 + std::bit_width(static_cast<uint32_t>(a.group - 1));
  a.inverse_group = static_cast<uint32_t>(ceil_div(int64_t{1} << a.group_shift, a.group));

  if (tensor_cores && !library.reads_scores) fold_scale(problem, a);
  if (const float cap = a.steps.arguments[abi::Steps::index_of(abi::kSoftcap)]; cap != 0) {
    a.inverse_cap = 1 / cap;
    a.cap_exponent = 2 * std::numbers::log2e_v<float> / cap;
  }
  a.temperature_in_bits = a.temperature * std::numbers::log2e_v<float>;
  a.real_headroom = static_cast<float>(a.headroom);
  return a;
}

Prologue::Prologue(const Device& device)
    : resolve_(device.load(device.kernels().resolve)),
      scan_mask_(device.load(device.kernels().scan_mask)) {}

void Prologue::launch(abi::cuda::AttendArgs args, const Grid& grid, Handle stream) const {
  if (args.sequences != 0) resolve_.launch({args.batch}, stream, args);
  if (args.mask_tiles == 0) return;
  const int64_t blocks = grid.mask_heads * grid.tiles;
  args.part_tiles = 0;
  args.splits = i32(even_splits(scan_mask_, blocks, grid.mask_columns * grid.tile_keys));
  args.parts = args.tiles * args.splits;
  args.part_blocks = args.splits > 1 ? i32(blocks * args.splits) : 0;
  scan_mask_.launch({blocks * args.splits}, stream, args);
}

}  // namespace attnc::runtime::cuda
