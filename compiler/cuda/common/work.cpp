#include "compiler/cuda/common/work.h"

#include "dsl/scalar/interval.h"

namespace attnc::compiler::cuda {
namespace {

using abi::cuda::AttendArgs;
using abi::cuda::Sequence;
using Halide::cast;
using Halide::strict_float;

#define ARG(member) ATTNC_ATTEND(values_, member)

Expr is_set(const Expr& address) { return address != cast<uint64_t>(0); }

View view_at(Values& values, size_t offset) {
  const auto word = [&](size_t i) { return values.field(Halide::UInt(64), offset + (8 * i)); };
  return {word(0), word(1), word(2), word(3)};
}

}  // namespace

Work::Work(Values& values, const Expr& tile_rows)
    : q(view_at(values, offsetof(AttendArgs, q))),
      k(view_at(values, offsetof(AttendArgs, k))),
      v(view_at(values, offsetof(AttendArgs, v))),
      out(view_at(values, offsetof(AttendArgs, out))),
      lse(view_at(values, offsetof(AttendArgs, lse))),
      mask(view_at(values, offsetof(AttendArgs, mask))),
      k_scales(view_at(values, offsetof(AttendArgs, k_scales))),
      v_scales(view_at(values, offsetof(AttendArgs, v_scales))),
      values_(values),
      group_(ARG(group)) {
  locate(tile_rows);
}

void Work::locate(const Expr& tile_rows) {
  const auto bind = [&](const Expr& value) { return values_.bind(value); };

  // Adjacent blocks read the same keys. Tiles run in reverse, so the longest causal rows start
  // first.
  const Expr tiles = ARG(tiles);
  kv_head_ = bind(quotient(values_.block_x(), tiles));
  const Expr tile = bind(tiles - 1 - (values_.block_x() - (kv_head_ * tiles)));

  const Expr ragged = bind(is_set(ARG(owners)));
  const Expr tiles_each = bind(quotient(tiles, ARG(batch)));
  batch_ = bind(select(ragged, load(Halide::Int(32), advance(ARG(owners), tile, 4), ragged),
                       quotient(tile, tiles_each)));

  const Expr listed = bind(is_set(ARG(sequences)));
  const Expr record = bind(advance(ARG(sequences), batch_, int{sizeof(Sequence)}));
  const auto entry = [&](size_t offset, const Expr& otherwise) {
    const Expr address = record + static_cast<int>(offset);
    return bind(select(listed, load(Halide::Int(32), address, listed), otherwise));
  };
  q_length_ = entry(offsetof(Sequence, q_length), ARG(q_length));
  q_start_ = entry(offsetof(Sequence, q_start), 0);
  kv_start_ = entry(offsetof(Sequence, kv_start), 0);
  kv_length_ = entry(offsetof(Sequence, kv_length), ARG(kv_length));
  q_offset_ = entry(offsetof(Sequence, q_offset),
                    select(ARG(has_q_offset) != 0, ARG(q_offset), kv_length_ - q_length_));
  sound_ = entry(offsetof(Sequence, sound), 1);

  const Expr first_tile =
      select(ragged, entry(offsetof(Sequence, first_tile), 0), batch_ * tiles_each);
  first_row_ = bind((tile - first_tile) * tile_rows);
  row_count_ = bind(select(first_row_ < 0, 0, min((q_length_ * group_) - first_row_, tile_rows)));
}

Expr Work::head(const Expr& i) const { return ((kv_head_ - query(i)) * group_) + row(i); }

Expr Work::band_begin(const Expr& i) const {
  const Expr key = cast<int64_t>(position(i)) - ARG(left);
  return cast<int32_t>(min(max(key, 0), cast<int64_t>(kv_length_)));
}

Expr Work::band_end(const Expr& i) const {
  const Expr key = cast<int64_t>(position(i)) + ARG(right) + 1;
  return cast<int32_t>(min(max(key, 0), cast<int64_t>(kv_length_)));
}

Work::Keys Work::keys(int step) const {
  const Expr begin = values_.bind(quotient(band_begin(0), step) * step);
  const Expr end = values_.bind(band_end(row_count_ - 1));
  const Expr all = step * ARG(splits);
  const Expr each = values_.bind(quotient(end - begin + all - 1, all) * step);
  const Expr first = values_.bind(begin + (values_.block_y() * each));
  return {first, values_.bind(min(first + each, end))};
}

Expr Work::row_address(const View& tensor, const Expr& i) const {
  return tensor.at(batch_, head(i), q_start_ + query(i));
}

// A cache without pages is treated as one page that is larger than any sequence.
Expr Work::key_address(const View& tensor, const Expr& k) const {
  const Expr paged = values_.bind(is_set(ARG(page_table)));
  const Expr table =
      values_.bind(advance(ARG(page_table), batch_, cast<int64_t>(ARG(pages_per_sequence)) * 4));
  const Expr shift = values_.bind(cast<uint32_t>(ARG(page_shift)));
  const Expr key = cast<uint32_t>(min(k, kv_length_ - 1));
  const Expr page = load(Halide::Int(32), advance(table, key >> shift, 4), paged);
  const Expr origin = values_.bind(tensor.at(select(paged, 0, batch_), kv_head_, kv_start_));
  const Expr within = values_.bind((cast<uint32_t>(1) << shift) - 1);
  return advance(advance(origin, page, tensor.batch), key & within, tensor.row);
}

// TMA reads zeros past the end of the tensor, but not past the end of a shorter sequence.
std::vector<Expr> Work::key_box(const View& tensor, const Expr& first, int count) const {
  const auto along = [&](const Expr& stride, const Expr& index) {
    return values_.bind(select(is_set(stride), index, 0));
  };
  return {first + count <= kv_length_ || values_.bind(kv_start_ + kv_length_ == ARG(kv_length)),
          kv_start_ + first, along(tensor.head, kv_head_), along(tensor.batch, batch_)};
}

Expr Work::partial_address(const Expr& split, const Expr& i) const {
  const Expr index = (((values_.block_x() * ARG(splits)) + split) * ARG(tile_rows)) + i;
  return advance(ARG(partials), index, 4 * (ARG(value_dim) + 2));
}

Expr Work::of_head(const Expr& list, const Expr& i, float absent) const {
  return select(is_set(list), load(Halide::Float(32), advance(list, head(i), 4), is_set(list)),
                absent);
}

Expr Work::slope(const Expr& i) const {
  return load(Halide::Float(32), advance(ARG(slopes), head(i), 4));
}

Expr Work::bias(const Expr& i, const Expr& k, const std::vector<dsl::DType>& types) const {
  const Expr row = mask.at(batch_, head(i), query(i));
  return load_widened(ARG(mask_type), types,
                      advance(row, min(k, kv_length_ - 1), cast<uint32_t>(ARG(mask_stride))));
}

Expr Work::initial_sum(const Expr& i) const {
  const Expr slope = of_head(ARG(slopes), i, 0);
  const Expr finite = strict_float(slope > -dsl::kInfinity && slope < dsl::kInfinity &&
                                   of_head(ARG(sinks), i, 0) < dsl::kInfinity);
  constexpr uint32_t kNaN = 0x7FC00000;
  return Halide::reinterpret<float>(select(sound_ != 0 && finite, cast<uint32_t>(0), Expr(kNaN)));
}

dsl::Epilogue Work::epilogue(const Expr& i, const Expr& max, const Expr& sum) const {
  return {max, sum, of_head(ARG(sinks), i, -dsl::kInfinity), ARG(headroom)};
}

dsl::BlockOptions Work::options(const dsl::Spec& spec, const std::vector<dsl::ParamValue>& params,
                                const Expr& first, int count) const {
  return {.keys = count,
          .batch = batch_,
          .q_offset = q_offset_,
          .q_length = q_length_,
          .kv_length = kv_length_,
          .first_key = first,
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

Expr Work::needs(abi::Step step, const Expr& first, int count) const {
  switch (step) {
    case abi::kMask:
    case abi::kScore: return dsl::always();
    case abi::kBand:
      return first < values_.bind(band_begin(row_count_ - 1)) ||
             first + count > values_.bind(band_end(0));
    default: return values_.bind((ARG(steps.taken) & int{step}) != 0);
  }
}

Work::TileClass Work::classify(const dsl::Spec& spec, const std::vector<dsl::ParamValue>& params,
                               const Expr& first, int count) const {
  if (spec.mask.empty()) return {dsl::always(), dsl::always()};
  const dsl::Point<dsl::Interval> box = {
      .batch = {batch_, batch_},
      .head = {kv_head_ * group_, ((kv_head_ + 1) * group_) - 1},
      .query = {values_.bind(position(0)), values_.bind(position(row_count_ - 1))},
      .key = {first, first + count - 1},
      .row = {values_.bind(query(0)), values_.bind(query(row_count_ - 1))},
      .q_length = {q_length_, q_length_},
      .kv_length = {kv_length_, kv_length_}};
  const dsl::MaskBounds bounds = dsl::bound_mask(spec.mask, box, params, dsl::Arrays::unknown);
  return {bounds.perhaps_visible, bounds.always_visible};
}

#undef ARG

}  // namespace attnc::compiler::cuda
