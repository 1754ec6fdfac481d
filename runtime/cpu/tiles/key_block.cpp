#include "runtime/cpu/tiles/key_block.h"

#include <algorithm>

#include "runtime/base/tensor.h"

namespace attnc::runtime {

KeyBlock::Side::Side(Arena& arena, const Selection& selection, KeyRows KeySource::* of,
                     int64_t width, bool strips, bool interleaved)
    : of_(of),
      rows_(arena.take<const void*>(abi::kMaxKeyBlock)),
      backend_(selection.backend),
      width_(width),
      scales_(arena.take<float>(abi::kMaxKeyBlock)),
      zeros_(arena.take<float>(width)),
      strips_(arena, backend_, Staged::kStrips,
              strips ? selection.largest(&abi::Blocking::key_block) : 0, width),
      interleaved_(arena, backend_, Staged::kInterleaved,
                   interleaved ? selection.largest(&abi::Blocking::key_block) : 0, width) {
  if (zeros_) std::fill_n(zeros_, width, 0.0f);
  // `in_place` offsets these even where the short schedule has located no rows.
  stored_.rows = rows_;
  stored_.scales = scales_;
}

void KeyBlock::Side::locate(const KeySource& source, int64_t head, Range keys) {
  const KeyRows& rows = source.*of_;
  const int64_t found = source.locate(rows, head, keys, rows_);
  stored_ = {rows_, rows.type, backend_.padded(found), width_, scales_};
  std::fill(rows_ + found, rows_ + stored_.count, zeros_);
  spacing_ = {};
  first_ = keys.begin;
  shift_ = 0;
  if (rows.type != ATTNC_I8) return;
  gather_scales(source, head, keys);
  std::fill(scales_ + found, scales_ + stored_.count, 0.0f);
}

// A shift would take the row of zeros anywhere, so the last key pads the table. The band hides it.
void KeyBlock::Side::tabulate(const KeySource& source, int64_t head, Range keys) {
  locate(source, head, keys);
  std::fill(rows_ + keys.size(), rows_ + stored_.count, rows_[keys.size() - 1]);
}

void KeyBlock::Side::gather_scales(const KeySource& source, int64_t head, Range keys) {
  const attnc_attention_args& args = source.problem->args;
  source.gather(of_ == &KeySource::keys ? args.k_scales : args.v_scales, head, keys, scales_);
}

bool KeyBlock::Side::find_floats(const KeySource& source, int64_t head, Range keys) {
  const KeyRows& rows = source.*of_;
  stride_ = rows.stride / int64_t{sizeof(float)};
  if (rows.type != ATTNC_F32 || rows.pages || std::abs(stride_) > kMaxTileStride) return false;
  first_ = keys.begin;
  floats_ = reinterpret_cast<const float*>(rows.at(head, keys.begin));
  return true;
}

void KeyBlock::Side::copy_floats(Staged& into) {
  into.load(Staged::kRows, Arithmetic::f32, stored_);
  floats_ = into.words();
  stride_ = into.stride();
}

KeyBlock::KeyBlock(Arena& arena, const Selection& selection)
    : keys(arena, selection, &KeySource::keys, selection.signature.dim, true,
           selection.backward != nullptr),
      values(arena, selection, &KeySource::values, selection.signature.value_dim,
             selection.backward != nullptr, selection.backward == nullptr),
      quarantine(arena, selection.backend, Quarantine::kKeys, abi::kMaxKeyBlock,
                 selection.backward ? keys.width_ : values.width_) {}

void KeyBlock::load(const KeySource& source, int64_t head, Range range, Use use, Schedule schedule,
                    Arithmetic arithmetic, bool careful) {
  if (schedule == Schedule::kDecode && !careful && !source.indices) {
    move_to(source, head, range, use);
    return;
  }
  const auto sifted = [&](const StoredRows& rows) {
    return careful ? quarantine.sift(rows, range.begin) : rows;
  };
  const bool is_short = schedule == Schedule::kShort;
  if (!is_short || !keys.find_floats(source, head, range)) {
    keys.locate(source, head, range);
    if (use >= kBackward) keys.interleaved_.load(arithmetic, sifted(keys.stored_));
    if (use == kQueryGradient) return;
    if (is_short) keys.copy_floats(keys.strips_);
    if (schedule == Schedule::kStaged) keys.strips_.load(arithmetic, keys.stored_);
  }
  if (values.width_ == 0 || use == kScores) return;
  // The short schedule reads whole vectors of each value.
  if (is_short && !careful && values.width_ == values.backend_.padded(values.width_) &&
      values.find_floats(source, head, range))
    return;
  values.locate(source, head, range);
  if (use == kForward) values.stored_ = sifted(values.stored_);
  if (is_short) values.copy_floats(values.interleaved_);
  if (schedule != Schedule::kStaged) return;
  (use == kForward ? values.interleaved_ : values.strips_).load(arithmetic, values.stored_);
}

}  // namespace attnc::runtime
