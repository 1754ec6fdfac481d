#include "runtime/cpu/tiles/visibility.h"

#include <algorithm>
#include <cstring>

#include "runtime/base/tensor.h"
#include "runtime/call/distance_bias.h"

namespace attnc::runtime {

Visibility::Visibility(Arena& arena, const Selection& selection, const Problem* problem,
                       const QueryRows& rows)
    : kernels_(*selection.backend.kernels),
      library_(*selection.backend.library),
      problem_(problem),
      rows_(rows),
      grain_(kernels_.lanes),
      pointers_(arena.take<const void*>(selection.largest(&abi::Blocking::tile_rows))),
      bias_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows), stride_)),
      gathered_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows), stride_)),
      flags_(arena.take<int32_t>(stride_)),
      chosen_(arena.take<int32_t>(stride_)) {}

void Visibility::begin(Schedule schedule) {
  has_mask_ = is_present(problem_->args.mask);
  is_short_ = schedule == Schedule::kShort;
  grain_ = is_short_ ? 1 : kernels_.lanes;
  repeats_ = false;
  last_block_ = {};
}

void Visibility::next_group() {
  const attnc_tensor& mask = problem_->args.mask;
  repeats_ = !kernels_.classify && (mask.shape[kHead] <= 1 || mask.strides[kHead] == 0);
}

Range Visibility::choose(const KeySource& source, Range entries) {
  int64_t count = 0;
  source.for_each_chosen(entries, [&](int32_t key) { chosen_[count++] = key; });
  std::fill(chosen_ + count, chosen_ + round_up(count, kernels_.lanes), 0);
  first_chosen_ = entries.begin;
  return {entries.begin, entries.begin + count};
}

abi::Visibility Visibility::classify_by_spec(Range rows, Range keys) const {
  int32_t visibility = abi::kVisible;
  if (kernels_.classify) {
    if (problem_->has_indices()) return abi::kMixed;
    const int64_t group = problem_->extents.group();
    const Range heads = rows_.head_range.piece(rows_.heads[rows.begin] / group, group);
    call(kernels_.classify, {.params = problem_->params(library_),
                             .visibility = &visibility,
                             .sequence = rows_.sequence.facts(),
                             .first_head = problem_->name_of(heads.begin),
                             .last_head = problem_->name_of(heads.last()),
                             .first_query = rows_.positions[rows.begin],
                             .last_query = rows_.positions[rows.last()],
                             .first_key = i32(keys.begin),
                             .last_key = i32(keys.last()),
                             .first_row = rows_.queries[rows.begin],
                             .last_row = rows_.queries[rows.last()]});
  }
  return static_cast<abi::Visibility>(visibility);
}

Range Visibility::open_keys() const {
  if (kernels_.classify || problem_->has_indices()) return {};
  const Range seen = rows_.seen_by_all(rows_.all());
  return {above(seen.begin), below(seen.end)};
}

abi::Visibility Visibility::classify(Range rows, Range keys) const {
  const Range any = keys & rows_.seen_by_any(rows);
  if (any.empty()) return abi::kHidden;
  const bool uniform = (keys & rows_.seen_by_all(rows)).size() == any.size();
  return std::min(classify_by_spec(rows, any), uniform ? abi::kVisible : abi::kMixed);
}

const Tile& Visibility::trim(Range rows, Range keys) {
  if (repeats_ && rows == last_.rows && keys == last_block_) return last_;
  last_block_ = keys;
  return last_ = make_tile(rows, keys);
}

Tile Visibility::make_tile(Range rows, Range keys) {
  Tile tile = {rows, keys & rows_.seen_by_any(rows)};
  if (tile.keys.empty()) return tile;
  tile.keys.begin = below(tile.keys.begin);
  if (kernels_.classify) trim_by_spec(tile);
  if (has_mask_ && !tile.keys.empty()) trim_by_dense_mask(tile);

  if (problem_->has_indices()) tile.key_positions = positions_of(tile.keys);

  // The band also hides the padding of the last vector.
  const Range padded = {tile.keys.begin, above(tile.keys.end)};
  if ((padded & rows_.seen_by_all(rows)).size() < padded.size()) tile.steps |= abi::kBand;
  return tile;
}

Tile Visibility::biased_by_distance(Tile tile) {
  for (int64_t r = tile.rows.begin; r < tile.rows.end; ++r) {
    pointers_[r - tile.rows.begin] =
        problem_->distance_bias->from(rows_.head_names[r], tile.keys.begin - rows_.positions[r]);
  }
  // The dense mask's bias may be needed again, so this takes the buffer that it did not.
  if (is_short_) {
    transpose_bias(tile, ATTNC_F32, tile.rows.size(), bias_);
    return tile;
  }
  call(kernels_.widen[kernel_type(ATTNC_F32)], {.rows = pointers_,
                                                .tile = gathered_,
                                                .factor = 1,
                                                .stride = i32(stride_),
                                                .count = i32(tile.rows.size()),
                                                .width = i32(tile.keys.size())});
  tile.bias = gathered_;
  tile.bias_stride = i32(stride_);
  return tile;
}

void Visibility::trim_by_spec(Tile& tile) const {
  Range& keys = tile.keys;
  const abi::Visibility whole = classify_by_spec(tile.rows, keys);
  if (whole == abi::kHidden) keys.end = keys.begin;
  if (whole != abi::kMixed) return;
  const auto vector_at = [&](int64_t key) {
    return keys.piece(key / kernels_.lanes, kernels_.lanes);
  };
  const auto hidden = [&](int64_t key) {
    return classify_by_spec(tile.rows, vector_at(key)) == abi::kHidden;
  };
  while (!keys.empty() && hidden(keys.begin)) keys.begin = vector_at(keys.begin).end;
  while (!keys.empty() && hidden(keys.last())) keys.end = vector_at(keys.last()).begin;
  tile.steps |= abi::kMask;
}

const void* Visibility::gather_mask(const void* row, const Tile& tile, int64_t r) const {
  const int64_t size = element_size(problem_->args.mask.dtype);
  auto* const to = reinterpret_cast<std::byte*>(gathered_ + (r * stride_));
  const int32_t* const positions = positions_of(tile.keys);
  for (int64_t j = 0; j < tile.keys.size(); ++j)
    std::memcpy(to + (j * size), static_cast<const std::byte*>(row) + (positions[j] * size), size);
  return to;
}

int64_t Visibility::locate_dense_mask(const Tile& tile) {
  const attnc_tensor mask = broadcast(problem_->args.mask);
  const void* const* const rows = rows_.mask_rows + tile.rows.begin;
  const bool by_head = mask.strides[kHead] != 0 && rows_.head_range.size() > 1;
  const bool one_row = mask.strides[kRow] == 0 && !by_head;
  const bool one_column = mask.strides[kColumn] == 0;
  const int64_t count = one_row ? 1 : tile.rows.size();
  const int64_t skip = tile.keys.begin * mask.strides[kColumn] * element_size(mask.dtype);
  for (int64_t r = 0; r < count; ++r) {
    pointers_[r] = problem_->has_indices() && !one_column
                       ? gather_mask(rows[r], tile, r)
                       : static_cast<const std::byte*>(rows[r]) + skip;
  }
  return count;
}

// Whatever its type, the mask becomes an additive one.
void Visibility::widen_dense_mask(Tile& tile, int64_t count) const {
  const attnc_tensor mask = broadcast(problem_->args.mask);
  const bool one_column = mask.strides[kColumn] == 0;
  call(kernels_.widen[kernel_type(mask.dtype)], {.rows = pointers_,
                                                 .tile = bias_,
                                                 .factor = 1,
                                                 .stride = i32(stride_),
                                                 .count = i32(count),
                                                 .width = one_column ? 1 : i32(tile.keys.size())});
  for (int64_t r = 0; one_column && r < count; ++r) {
    float* const row = bias_ + (r * stride_);
    std::fill_n(row + 1, round_up(tile.keys.size(), kernels_.lanes) - 1, *row);
  }
  tile.bias = bias_;
  tile.bias_stride = count == 1 ? 0 : i32(stride_);
}

// If both ends of the first row are visible and one is not 0, a scan could spare nothing.
bool Visibility::is_a_bias(const Tile& tile) const {
  const attnc_tensor mask = broadcast(problem_->args.mask);
  if (!is_float(mask.dtype) || mask.strides[kColumn] == 0) return false;
  const int32_t first = mask_flags(mask.dtype, pointers_[0], {0, 1});
  const int32_t last =
      mask_flags(mask.dtype, pointers_[0], {tile.keys.size() - 1, tile.keys.size()});
  return (first & last & abi::kSomeVisible) != 0 && ((first | last) & abi::kSomeNonZero) != 0;
}

bool Visibility::find_bias(Tile& tile, int64_t count) const {
  const attnc_tensor& mask = problem_->args.mask;
  const int64_t stride = count == 1 ? 0 : mask.strides[kRow];
  if (mask.dtype != ATTNC_F32 || (count > 1 && !rows_.are_consecutive()) ||
      above(tile.keys.end) != tile.keys.end || std::abs(stride) > kMaxTileStride)
    return false;
  tile.bias = static_cast<const float*>(pointers_[0]);
  tile.bias_stride = i32(stride);
  return true;
}

void Visibility::transpose_bias(Tile& tile, attnc_dtype type, int64_t count, float* to) const {
  const int64_t padded_rows = round_up(tile.rows.size(), kernels_.lanes);
  std::fill(pointers_ + count, pointers_ + padded_rows, pointers_[0]);
  tile.bias = to;
  tile.bias_stride = i32(round_up(tile.keys.size(), kernels_.lanes));
  call(kernels_.pack[kernel_type(type)], {.rows = pointers_,
                                          .tile = to,
                                          .factor = 1,
                                          .stride = tile.bias_stride,
                                          .count = i32(padded_rows / kernels_.lanes),
                                          .width = i32(tile.keys.size())});
}

void Visibility::trim_by_dense_mask(Tile& tile) {
  if (summary_) {
    const Range queries = {rows_.queries[tile.rows.begin], rows_.queries[tile.rows.last()] + 1};
    const int32_t flags = summary_->flags(rows_.sequence.index, queries, tile.keys);
    if (flags == abi::kSomeNonZero) tile.keys.end = tile.keys.begin;
    if (flags != (abi::kSomeVisible | abi::kSomeNonZero)) return;
  }
  const int64_t count = locate_dense_mask(tile);
  const attnc_dtype type = problem_->args.mask.dtype;
  const bool is_bias = is_a_bias(tile);
  if (is_bias) tile.steps |= abi::kBias;
  if (is_bias && is_short_ && kernels_.pack[kernel_type(type)]) {
    transpose_bias(tile, type, count, gathered_);
    return;
  }
  if (is_bias && !is_short_ && find_bias(tile, count)) return;
  widen_dense_mask(tile, count);
  if (!is_bias) scan_dense_mask(tile, count);
  if (!is_short_ || (tile.steps & abi::kBias) == 0) return;
  for (int64_t r = 0; r < count; ++r) pointers_[r] = tile.bias + (r * stride_);
  transpose_bias(tile, ATTNC_F32, count, gathered_);
}

void Visibility::scan_dense_mask(Tile& tile, int64_t count) const {
  call(kernels_.scan_mask, {.bias = bias_,
                            .flags = flags_,
                            .stride = i32(stride_),
                            .rows = i32(count),
                            .vectors = i32(ceil_div(tile.keys.size(), kernels_.lanes))});
  Range kept = {0, tile.keys.size()};
  while (!kept.empty() && (flags_[kept.begin] & abi::kSomeVisible) == 0) ++kept.begin;
  while (!kept.empty() && (flags_[kept.last()] & abi::kSomeVisible) == 0) --kept.end;
  if (!kept.empty()) kept = {below(kept.begin), std::min(above(kept.end), tile.keys.size())};
  int32_t flags = 0;
  for (int64_t j = kept.begin; j < kept.end; ++j) flags |= flags_[j];
  if ((flags & abi::kSomeNonZero) != 0) tile.steps |= abi::kBias;
  tile.bias += kept.begin;
  tile.keys = {tile.keys.begin + kept.begin, tile.keys.begin + kept.end};
}

}  // namespace attnc::runtime
