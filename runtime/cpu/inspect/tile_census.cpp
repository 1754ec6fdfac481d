#include "runtime/cpu/inspect/tile_census.h"

#include <algorithm>
#include <cmath>

namespace attnc::runtime {

int64_t TileCensus::Entry::visible(int64_t row, Range among) const {
  if (!scores) return visibility == abi::kVisible ? among.size() : 0;
  const float* const first = scores + (row * abi::kScoreStride) + among.begin - keys.begin;
  return among.size() - std::count(first, first + among.size(), -INFINITY);
}

TileCensus::Scratch::Scratch(Arena& arena, const Selection& selection, const Problem* problem)
    : rows(arena, selection.largest(&abi::Blocking::tile_rows)),
      visibility(arena, selection, problem, rows),
      scores(arena.take<float>(selection.largest(&abi::Blocking::tile_rows), abi::kScoreStride)) {}

TileCensus::TileCensus(const Selection& selection, const Problem& problem)
    : selection_(selection),
      problem_(problem),
      blocking_(selection.backward ? selection.backward->blocking
                                   : selection.for_extents(problem.extents).blocking),
      memory_(allocate(size_of<Scratch>(selection))),
      arena_(memory_.get()),
      scratch_(arena_, selection, &problem) {
  if (!selection.backward)
    scratch_.visibility.begin(selection.schedule_of(selection.for_extents(problem.extents)));
}

int64_t TileCensus::strips() const {
  return ceil_div(problem_.rows_together(problem_.extents.q_length), blocking_.tile_rows);
}

void TileCensus::visit(int64_t sequence, int64_t kv_head, int64_t strip,
                       const std::function<void(const Entry&)>& visitor) {
  const Sequence s = problem_.sequence(sequence);
  const int64_t group = problem_.extents.group();
  QueryRows& rows = scratch_.rows;
  rows.assign(problem_, s, {kv_head * group, (kv_head + 1) * group},
              Range{0, s.q_length * group}.piece(strip, blocking_.tile_rows));
  const int32_t score = selection_.backend.library->has_score ? abi::kScore : 0;
  Range{0, s.kv_length}.for_pieces(blocking_.key_block, [&](Range keys) {
    Entry entry = {rows, keys, scratch_.visibility.classify(rows.all(), keys)};
    if (entry.visibility == abi::kHidden) {
      visitor(entry);
      return;
    }
    rows.all().for_pieces(entry.visibility == abi::kMixed ? blocking_.edge_rows : rows.count,
                          [&](Range low) {
                            const Tile tile = scratch_.visibility.trim(low, keys);
                            entry.computed += low.size() * std::max<int64_t>(tile.keys.size(), 0);
                          });
    // `classify` speaks only of the keys inside the band.
    if (entry.computed < rows.count * keys.size()) entry.visibility = abi::kMixed;
    if (entry.visibility == abi::kMixed || score != 0) {
      evaluate(keys, abi::kMask | abi::kBand | score);
      entry.scores = scratch_.scores;
    }
    visitor(entry);
  });
}

void TileCensus::evaluate(Range keys, int32_t steps) const {
  const abi::TargetKernels& kernels = *selection_.backend.kernels;
  const QueryRows& rows = scratch_.rows;
  std::fill_n(scratch_.scores, rows.count * abi::kScoreStride, 0.0f);
  call(kernels.steps.adjust, {.scores = scratch_.scores,
                              .positions = rows.positions,
                              .heads = rows.head_names,
                              .band_begins = rows.band_begins,
                              .band_ends = rows.band_ends,
                              .params = problem_.params(*selection_.backend.library),
                              .steps = {steps},
                              .sequence = rows.sequence.facts(),
                              .rows = i32(rows.count),
                              .vectors = i32(ceil_div(keys.size(), kernels.lanes)),
                              .first_key = i32(keys.begin)});
}

}  // namespace attnc::runtime
