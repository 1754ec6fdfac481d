#include "compiler/cuda/common/work.h"

#include <utility>

namespace attnc::compiler::cuda {

using abi::cuda::MaskTile;
using abi::cuda::Sequence;
using Halide::cast;
using Halide::strict_float;

#define ARG(member) ATTNC_ATTEND(values_, member)

Work::Work(Values& values, const Expr& tile_rows, Expr tile_keys, Keeps keeps)
    : q(ATTNC_VIEW(values, AttendArgs, q)),
      k(ATTNC_VIEW(values, AttendArgs, k)),
      v(ATTNC_VIEW(values, AttendArgs, v)),
      out(ATTNC_VIEW(values, AttendArgs, out)),
      lse(ATTNC_VIEW(values, AttendArgs, lse)),
      mask(ATTNC_VIEW(values, AttendArgs, mask)),
      k_scales(ATTNC_VIEW(values, AttendArgs, k_scales)),
      v_scales(ATTNC_VIEW(values, AttendArgs, v_scales)),
      values_(values),
      keeps_(keeps),
      tile_rows_(tile_rows),
      tile_keys_(std::move(tile_keys)),
      group_(ARG(group)) {
  const Tiling rows = {ARG(tiles), ARG(owners), offsetof(Sequence, first_tile)};
  keeps == Keeps::rows ? keep_rows(rows) : keep_keys();
  row_count_ = values_.bind(min((q_length_ * group_) - first_row_, tile_rows));
  row_tile_ = values_.bind(first_tile(rows) + quotient(first_row_, tile_rows));
  // A tile that is split leaves its own block idle, and a spare part is beyond its tile's splits.
  is_active_ =
      keeps == Keeps::rows
          ? has_rows() && select(takes_part_, splits_ > 1 && split_ < splits_, splits_ == 1)
          : first_key_ >= 0 && has_key(first_key_);
}

// Under causality the last rows have the longest walks, so those start first.
void Work::keep_rows(const Tiling& rows) {
  const Expr& block = values_.block_x();
  takes_part_ = values_.bind(block < ARG(part_blocks));
  const Expr place = find_head(select(takes_part_, block, block - ARG(part_blocks)),
                               select(takes_part_, ARG(parts), rows.tiles));
  const Expr is_uneven = values_.bind(is_set(ARG(part_tiles)));
  const Expr listed =
      load(Halide::Int(32), advance(ARG(part_tiles), place, 4), is_uneven && takes_part_);
  const Expr tile = values_.bind(select(!takes_part_, rows.tiles - 1 - place, is_uneven, listed,
                                        quotient(place, ARG(splits))));
  const Expr index = values_.bind(locate(rows, tile));
  first_row_ = values_.bind(index * tile_rows_);
  first_key_ = values_.local();

  splits_ = values_.bind(select(is_uneven, entry(offsetof(Sequence, splits), 1), ARG(splits)));
  first_part_ = values_.bind(select(
      is_uneven, entry(offsetof(Sequence, first_part), 0) + (index * splits_), tile * splits_));
  split_ = values_.bind(select(takes_part_, place - first_part_, 0));
}

void Work::keep_keys() {
  const Tiling keys = {ARG(key_tiles), ARG(key_owners), offsetof(Sequence, first_key_tile)};
  first_key_ = values_.bind(locate(keys, find_head(values_.block_x(), keys.tiles)) * tile_keys_);
  first_row_ = values_.local();
}

Expr Work::entry(size_t offset, const Expr& otherwise) const {
  const Expr listed = is_set(ARG(sequences));
  const Expr address =
      advance(ARG(sequences), batch_, int{sizeof(Sequence)}) + static_cast<int>(offset);
  return values_.bind(select(listed, load(Halide::Int(32), address, listed), otherwise));
}

Expr Work::first_tile(const Tiling& tiling) const {
  return values_.bind(select(is_set(tiling.owners), entry(tiling.first_field, 0),
                             batch_ * quotient(tiling.tiles, ARG(batch))));
}

// Adjacent blocks have the same key head, and so read the same memory.
Expr Work::find_head(const Expr& block, const Expr& count) {
  kv_head_ = values_.bind(quotient(block, count));
  return values_.bind(block - (kv_head_ * count));
}

Expr Work::locate(const Tiling& tiling, const Expr& tile) {
  const auto& [tiles, owners, first_field] = tiling;
  const Expr ragged = values_.bind(is_set(owners));
  batch_ = values_.bind(select(ragged, load(Halide::Int(32), advance(owners, tile, 4), ragged),
                               quotient(tile, quotient(tiles, ARG(batch)))));

  q_length_ = entry(offsetof(Sequence, q_length), ARG(q_length));
  q_start_ = entry(offsetof(Sequence, q_start), 0);
  kv_start_ = entry(offsetof(Sequence, kv_start), 0);
  kv_length_ = entry(offsetof(Sequence, kv_length), ARG(kv_length));
  q_offset_ = entry(offsetof(Sequence, q_offset),
                    select(ARG(has_q_offset) != 0, ARG(q_offset), kv_length_ - q_length_));
  sound_ = entry(offsetof(Sequence, sound), 1);
  return tile - first_tile(tiling);
}

Expr Work::name_of_head(const Expr& head) const { return look_up(ARG(head_names), head, q.data); }

// Every optional step needs this, and a division would take 20 instructions.
Expr Work::query(const Expr& i) const {
  const Expr product = cast<uint64_t>(cast<uint32_t>(row(i))) * cast<uint64_t>(ARG(inverse_group));
  return cast<int32_t>(product >> cast<uint64_t>(ARG(group_shift)));
}

Expr Work::head(const Expr& i) const { return ((kv_head_ - query(i)) * group_) + row(i); }

// The length is widened as unsigned, so that its upper half takes no register.
Expr Work::within_keys(const Expr& key) const {
  return cast<int32_t>(min(max(key, 0), cast<int64_t>(cast<uint32_t>(kv_length_))));
}

Expr Work::band_begin(const Expr& i) const {
  return within_keys(cast<int64_t>(position(i)) - ARG(left));
}

// The 1 is added first, or `right + 1` would hold two registers for the whole loop.
Expr Work::band_end(const Expr& i) const {
  return within_keys(cast<int64_t>(position(i) + 1) + ARG(right));
}

Work::Walk Work::walk() const {
  if (keeps_ == Keeps::keys) {
    const auto row_at = [&](const Expr& position) {
      const Expr query = min(max(position - cast<int64_t>(q_offset_), 0), cast<int64_t>(q_length_));
      return values_.bind(cast<int32_t>(query) * group_);
    };
    const Expr begin = row_at(cast<int64_t>(first_key_) - ARG(right));
    const Expr end = row_at(cast<int64_t>(min(first_key_ + tile_keys_, kv_length_)) + ARG(left));
    return {first_row_, values_.bind(quotient(begin, tile_rows_) * tile_rows_),
            values_.bind(select(begin < end, end, 0))};
  }
  const Expr begin = values_.bind(quotient(band_begin(0), tile_keys_) * tile_keys_);
  const Expr end = values_.bind(band_end(row_count_ - 1));
  const Expr all = tile_keys_ * splits_;
  const Expr each = values_.bind(quotient(end - begin + all - 1, all) * tile_keys_);
  const Expr first = values_.bind(begin + (split_ * each));
  return {first_key_, first, values_.bind(min(first + each, end))};
}

Expr Work::row_address(const View& tensor, const Expr& i) const {
  return tensor.at(batch_, head(i), q_start_ + query(i));
}

// A cache without pages is treated as one page that is larger than any sequence.
Expr Work::key_address(const View& tensor, const Expr& k) const {
  const Expr paged = values_.bind(is_set(ARG(page_table)));
  const Expr first_page = values_.bind(cast<uint32_t>(batch_ * ARG(pages_per_sequence)));
  const Expr shift = values_.bind(cast<uint32_t>(ARG(page_shift)));
  const Expr key = cast<uint32_t>(min(k, kv_length_ - 1));
  const Expr page =
      load(Halide::Int(32), advance(ARG(page_table), first_page + (key >> shift), 4), paged);
  const Expr origin = values_.bind(tensor.at(select(paged, 0, batch_), kv_head_, kv_start_));
  const Expr within = values_.bind((cast<uint32_t>(1) << shift) - 1);
  return advance(advance(origin, page, tensor.batch), key & within, tensor.row);
}

// TMA reads zeros past the end of the tensor, but not past the end of a shorter sequence.
std::vector<Expr> Work::key_box(const View& tensor) const {
  const auto along = [&](const Expr& stride, const Expr& index) {
    return values_.bind(select(is_set(stride), index, 0));
  };
  return {first_key_ + tile_keys_ <= kv_length_ ||
              values_.bind(kv_start_ + kv_length_ == ARG(kv_length)),
          kv_start_ + first_key_, along(tensor.head, kv_head_), along(tensor.batch, batch_)};
}

Expr Work::pair_address(const View& tensor, const Expr& stride, const Expr& i,
                        const Expr& k) const {
  return advance(tensor.at(batch_, head_name(i), query(i)), min(k, kv_length_ - 1),
                 cast<uint32_t>(stride));
}

Expr Work::record_address(const View& records, const Expr& i) const {
  return advance(values_.bind(records.at(batch_, kv_head_, q_start_ * group_)), row(i),
                 int{sizeof(abi::cuda::RowRecord)});
}

Expr Work::mask_tile_address(const Expr& k) const {
  const Expr first =
      values_.bind((kv_head_ * ARG(mask_tiles_per_head)) + (row_tile_ * ARG(mask_tiles_per_row)));
  return advance(ARG(mask_tiles), first + quotient(k, tile_keys_), int{sizeof(MaskTile)});
}

Expr Work::part_address(const Expr& part, const Expr& i) const {
  return advance(ARG(partials), (part * ARG(tile_rows)) + i, 4 * (ARG(value_dim) + 2));
}

Expr Work::partial_address(const Expr& split, const Expr& i) const {
  return part_address(values_.bind((kv_head_ * ARG(parts)) + first_part_) + split, i);
}

Expr Work::of_head(const Expr& list, const Expr& i, float absent) const {
  return select(is_set(list), load(Halide::Float(32), advance(list, head(i), 4), is_set(list)),
                absent);
}

Expr Work::slope(const Expr& i) const {
  return load(Halide::Float(32), advance(ARG(slopes), head(i), 4));
}

Expr Work::sink(const Expr& i) const { return of_head(ARG(sinks), i, -dsl::kInfinity); }

Expr Work::bias(const Expr& i, const Expr& k, std::span<const dsl::DType> types) const {
  return load_widened(ARG(mask_type), types, pair_address(mask, ARG(mask_stride), i, k));
}

// LLVM would share `first_key_ + tile_keys_` with the loop's step, and then lose its induction.
Expr Work::has_paired_bias() const {
  return ARG(mask_in_pairs) != 0 && kv_length_ - first_key_ >= tile_keys_;
}

Expr Work::paired_bias(const Expr& i, const Expr& j, dsl::DType type) const {
  const Halide::Type stored = dsl::storage_type(type);
  const int bits = stored.bits();
  const Expr first = advance(mask.at(batch_, head_name(i), query(i)), first_key_, stored.bytes());
  const Expr both = load(Halide::UInt(2 * bits), advance(first, j & ~1, stored.bytes()));
  const Expr own = cast(Halide::UInt(bits), select((j & 1) == 0, both, both >> bits));
  return dsl::widen(Halide::reinterpret(stored, own), type);
}

Expr Work::initial_sum(const Expr& i) const {
  const Expr slope = of_head(ARG(slopes), i, 0);
  const Expr finite = strict_float(slope > -dsl::kInfinity && slope < dsl::kInfinity &&
                                   of_head(ARG(sinks), i, 0) < dsl::kInfinity);
  return zero_or_nan(sound_ != 0 && finite);
}

dsl::Epilogue Work::epilogue(const Expr& i, const Expr& max, const Expr& sum) const {
  return {max, sum, sink(i), ARG(headroom)};
}

dsl::BlockOptions Work::options(const dsl::Spec& spec,
                                const std::vector<dsl::ParamValue>& params) const {
  return {.keys = tile_keys_,
          .batch = batch_,
          .q_offset = q_offset_,
          .q_length = q_length_,
          .kv_length = kv_length_,
          .first_key = first_key_,
          .argument_of =
              [this](abi::Step step) {
                return values_.field(Halide::Float(32),
                                     offsetof(abi::cuda::AttendArgs, steps.arguments) +
                                         (abi::Steps::index_of(step) * sizeof(float)));
              },
          .headroom = ARG(headroom),
          .score = spec.score,
          .mask = spec.mask,
          .minus_inf_hides = spec.minus_inf_hides,
          .params = params};
}

Expr Work::drops() const { return values_.bind(ARG(dropout_threshold) >= 0); }

dsl::Dropout Work::dropout(const Expr& seed) const {
  const Func stream = func_of([&](const Expr& word, const Expr& i) {
    const Expr both = dsl::stream_of(seed, batch_, head(i), position(i));
    return cast<uint32_t>(both >> cast<uint64_t>(32 * word));
  });
  return {first_key_, ARG(dropout_threshold), ARG(dropout_factor), stream};
}

dsl::MaskBounds Work::bound_mask(const dsl::BlockOptions& options) const {
  if (options.mask.empty()) return {dsl::always(), dsl::always()};
  const auto over = [&](const Expr& first, const Expr& last) {
    return dsl::Interval{values_.bind(first), values_.bind(last)};
  };
  const Expr first_head = kv_head_ * group_;
  const dsl::Point<dsl::Interval> box = {
      .batch = {batch_, batch_},
      .head = over(name_of_head(first_head), name_of_head(first_head + group_ - 1)),
      .query = over(position(0), position(row_count_ - 1)),
      .key = {first_key_, first_key_ + tile_keys_ - 1},
      .row = over(query(0), query(row_count_ - 1)),
      .q_length = {q_length_, q_length_},
      .kv_length = {kv_length_, kv_length_}};
  return dsl::bound_mask(options.mask, box, options.params, dsl::Arrays::unknown);
}

// A mask that was not scanned may hold anything.
Expr Work::mask_flag(size_t offset) const {
  const Expr scanned = values_.bind(is_set(ARG(mask_tiles)));
  const Expr address = mask_tile_address(first_key_) + static_cast<int>(offset);
  return !scanned || load(Halide::UInt(8), address, scanned) != 0;
}

Expr Work::is_visible(const dsl::BlockOptions& options) const {
  return bound_mask(options).perhaps_visible && mask_flag(offsetof(MaskTile, is_visible));
}

Expr Work::needs(abi::Step step, const dsl::BlockOptions& options) const {
  Expr is_taken = values_.bind((ARG(steps.taken) & int{step}) != 0);
  switch (step) {
    case abi::kMask: return !bound_mask(options).always_visible;
    case abi::kScore: return dsl::always();
    case abi::kBias: return is_taken && mask_flag(offsetof(MaskTile, is_biased));
    case abi::kBand:
      return first_key_ < values_.bind(band_begin(row_count_ - 1)) ||
             first_key_ + tile_keys_ > values_.bind(band_end(0));
    default: return is_taken;
  }
}

#undef ARG

}  // namespace attnc::compiler::cuda
