#include "runtime/cpu/tiles/scorer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

Lookahead make_lookahead(Arena& arena, const Selection& selection, int64_t max_rows) {
  const int64_t widest =
      std::max(selection.signature.dim, selection.signature.value_dim) * element_size(ATTNC_F32);
  const int64_t key_block = abi::kMaxKeyBlock;
  const int64_t rows = 2 * (max_rows + (2 * key_block));
  const int64_t of_mask =
      max_rows * ceil_div(key_block * element_size(ATTNC_F32), Lookahead::kLine);
  return {arena, (rows * ceil_div(widest, Lookahead::kLine)) + of_mask};
}

abi::DecodeScratch make_decode_scratch(Arena& arena, const Selection& selection) {
  const int64_t blocks =
      ceil_div(std::max(selection.signature.dim, selection.signature.value_dim), abi::kBlock);
  const int64_t parts = abi::kFewRows * blocks;
  auto* const tile = arena.take<float>(parts, abi::kBlock);
  if (!is_integer(selection.decode->arithmetic) && !is_integer(selection.decode_values->arithmetic))
    return {tile};
  return {.tile = tile,
          .words = arena.take<uint16_t>(parts, abi::DecodeScratch::kKeyStride),
          .steps = arena.take<float>(parts),
          .inverses = arena.take<float>(parts),
          .offsets = arena.take<int32_t>(parts),
          .scales = arena.take<uint16_t>(blocks, abi::DecodeScratch::kKeyStride),
          .ranges = arena.take<float>(abi::kMaxKeyBlock)};
}

}  // namespace

Scorer::Scorer(Arena& arena, const Selection& selection, int64_t max_rows, const Problem* problem)
    : rows(arena, max_rows),
      selection_(selection),
      kernels_(*selection.backend.kernels),
      problem_(problem),
      block_(arena, selection),
      pointers_(arena.take<const void*>(selection.backend.padded(max_rows))),
      queries_(arena, selection.backend, Staged::kRows, max_rows, selection.signature.dim),
      scores_(arena.take<float>(selection.tile_size())),
      rescale_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))),
      weight_scales_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))),
      decode_scratch_(make_decode_scratch(arena, selection)),
      hidden_(arena, selection),
      lookahead_(make_lookahead(arena, selection, max_rows)),
      visibility_(arena, selection, problem, rows),
      spare_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))),
      weight_words_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows),
                                      abi::weight_stride(Arithmetic::bf16))),
      zeros_(arena.take<float>(kMaxHeadDim)),
      centre_scores_(arena.take<float>(max_rows)),
      wide_query_(arena.take<float>(kMaxHeadDim)) {
  if (zeros_) std::fill_n(zeros_, kMaxHeadDim, 0.0f);
}

void Scorer::begin(abi::Kernel<abi::ScoreArgs> score, const abi::Blocking& blocking,
                   Arithmetic arithmetic, Schedule schedule) {
  const bool in_place = schedule == Schedule::kDecode;
  score_ = score;
  schedule_ = schedule;
  tile_steps_ = is_short() ? &kernels_.short_steps : &kernels_.steps;
  softmax_ = tile_steps_->softmax[arithmetic];
  visibility_.begin(schedule);
  blocking_ = blocking;
  arithmetic_ = in_place ? Arithmetic::f32 : arithmetic;
  headroom_ = headroom_for(rows.sequence.kv_length + 1);
  source_ = {*problem_, rows.sequence, rows.key_heads.begin, rows.queries[0]};
  // Prefill also prefetches its queries and output, whose rows may lie apart.
  const int64_t run = in_place ? std::min<int64_t>(blocking.key_block, rows.sequence.kv_length) : 1;
  run_bytes_ = source_.run_bytes(run, rows.key_heads.size());
  query_factor_ = problem_->query_factor();
  steps_ = problem_->steps(*selection_.backend.library, query_factor_);
  has_lookahead_ = false;
  centres_ = problem_->needed_centres(*selection_.backend.library, rows.sequence);
  stage_queries();
}

void Scorer::next_group() {
  rows.next_group(*problem_);
  visibility_.next_group();
  stage_queries();
}

void Scorer::stage_queries() {
  const QueryFactors factors = query_factors(arithmetic_);
  queries_.load(is_short() ? Staged::kStrips : Staged::kRows, arithmetic_, locate(problem_->args.q),
                factors.in_words);
  if (arithmetic_ == Arithmetic::bf16)
    std::fill_n(queries_.scales(), rows.count, factors.in_scales);
  if (centres_) score_centres();
}

void Scorer::score_centres() {
  const int64_t dim = selection_.signature.dim;
  for (int64_t r = 0; r < rows.count; ++r) {
    call(kernels_.widen[kernel_type(problem_->args.q.dtype)], {.rows = pointers_ + r,
                                                               .tile = wide_query_,
                                                               .factor = query_factor_,
                                                               .stride = kMaxHeadDim,
                                                               .count = 1,
                                                               .width = i32(dim)});
    const float* const centre = centres_ + (rows.heads[r] / problem_->extents.group() * dim);
    centre_scores_[r] =
        static_cast<float>(std::inner_product(centre, centre + dim, wide_query_, 0.0));
  }
}

void Scorer::add_centre_scores(const Tile& tile) const {
  const float* const of_rows = centre_scores_ + tile.rows.begin;
  const int64_t across = (is_short() ? tile.rows : tile.keys).size();
  for (int64_t n = 0; n < (is_short() ? tile.keys : tile.rows).size(); ++n) {
    float* const line = scores_ + (n * (is_short() ? abi::kShortStride : abi::kScoreStride));
    for (int64_t x = 0; x < across; ++x) line[x] += of_rows[is_short() ? x : n];
  }
}

Scorer::QueryFactors Scorer::query_factors(Arithmetic arithmetic) const {
  const float factor = problem_->query_factor();
  const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(factor) & 0xFF800000);
  if (arithmetic != Arithmetic::bf16 || power == 0) return {factor, 1};
  return {power, factor / power};
}

StoredRows Scorer::locate(const attnc_tensor& tensor) {
  rows.locate(tensor, rows.sequence.q_batch, rows.sequence.q_start, pointers_);
  pad_pointers(rows.count);
  return {pointers_, tensor.dtype, rows.count, tensor.shape[kColumn]};
}

void Scorer::pad_pointers(int64_t count) {
  std::fill(pointers_ + count, pointers_ + selection_.backend.padded(count), zeros_);
}

void Scorer::reset(const Partial& partial, bool first) const {
  partial.clear(rows.count);
  const float* const sinks = problem_->args.sinks;
  if (!first || !sinks) return;
  partial.set_logits(kernels_, rows.count, headroom_,
                     [&](int64_t r) { return sinks[rows.heads[r]]; });
}

// A few rows stand for all, since this only paces the prefetches.
float Scorer::pairs_among(Range keys) const {
  if (schedule_ == Schedule::kDecode || (keys & rows.seen_by_all(rows.all())).size() == keys.size())
    return static_cast<float>(rows.count * keys.size());
  const int64_t step = ceil_div(rows.count, 16);
  int64_t pairs = 0;
  for (int64_t r = step / 2; r < rows.count; r += step)
    pairs += std::max<int64_t>(0, (keys & rows.seen_by_any({r, r + 1})).size());
  return static_cast<float>(pairs * step);
}

Rounds Scorer::rounds_of(const Sequence& sequence, Range band, Range keys) const {
  if (problem_->has_indices())
    return {keys & problem_->walk(sequence), blocking_.key_block, Rounds::kAscending};
  // In whole vectors, so that what pads a tile does not depend on the item that the tile is in.
  const Range whole = {band.begin & -kernels_.lanes,
                       std::min(selection_.backend.padded(band.end), sequence.kv_length)};
  const bool in_halves = schedule_ == Schedule::kDecode &&
                         blocking_.streams == Rounds::kStreamsOfHalves &&
                         !problem_->omits_values(sequence);
  const auto halves = rows.key_heads.size() > 1 ? Rounds::kHalvesInTurn : Rounds::kHalvesTogether;
  return {(keys & band).empty() ? Range{} : keys & whole, blocking_.key_block,
          in_halves ? halves : Rounds::kAscending};
}

Range Scorer::choose(Range entries) {
  const Range block = visibility_.choose(source_, entries);
  rows.see_only(block);
  return block;
}

void Scorer::look_ahead(const Rounds& rounds, int64_t n, KeyBlock::Use use, const Item* next) {
  const Range last = std::exchange(listed_, n + 1 < rounds.count() ? rounds[n + 1][0] : Range{});
  // The first round's list is paced for a block that may be short, so it is not used again.
  if (schedule_ == Schedule::kDecode && source_.is_even() && n >= 2 && !last.empty() &&
      !listed_.empty()) {
    const int64_t distance = listed_.begin - last.begin;
    lookahead_.move(distance * source_.keys.stride, distance * source_.values.stride);
  } else {
    write_lookahead(rounds, n, use, next);
  }
}

void Scorer::write_lookahead(const Rounds& rounds, int64_t n, KeyBlock::Use use, const Item* next) {
  const auto [first, second] = rounds[n];
  const bool rows_are_alike = schedule_ == Schedule::kDecode && !source_.has_scales();
  lookahead_.clear(run_bytes_, rows_are_alike ? Lookahead::kLong : Lookahead::kShort);
  if (!blocking_.prefetch) return;
  const bool with_values = use != KeyBlock::kScores;
  const float pairs = pairs_among(first) + pairs_among(second);
  work_ = work_of(pairs, with_values);
  const bool last = n + 1 == rounds.count();
  const bool has_many_rows = next && schedule_ != Schedule::kDecode && !source_.indices;
  if (!last) source_.prefetch(rounds[n + 1], rows.key_heads, with_values, lookahead_);
  if (!last && has_many_rows)
    prefetch_mask(rows.sequence, rows.head_range, rows.query_range(), rounds[n + 1][0]);
  if (has_many_rows) prefetch_rows(*next, first, pairs, rounds.keys());
  if (next && last) {
    const Range key_heads = problem_->extents.key_heads_of(next->heads);
    const Sequence& s = next->sequence;
    const int64_t query = next->rows.begin / next->heads.size();
    const Range band = {problem_->band(s, s.q_offset + query).begin, problem_->band(s).end};
    const Round round = rounds_of(s, band, next->keys)[0];
    KeySource(*problem_, s, key_heads.begin, query)
        .prefetch(round, key_heads, with_values, lookahead_);
    if (has_many_rows) prefetch_mask(s, next->heads, next->queries(), round[0]);
  }
  lookahead_.cut_into(blocking_.streams);
}

void Scorer::look_ahead_to(const Item& next, int64_t items) {
  const Sequence& s = next.sequence;
  const Range key_heads = problem_->extents.key_heads_of(next.heads);
  const int64_t stripe =
      problem_->has_heads_in_tokens() ? std::max<int64_t>(key_heads.size(), 1) : 1;
  has_lookahead_ = true;
  lookahead_.clear(source_.run_bytes(next.keys.size(), stripe));
  if (!blocking_.prefetch || next.heads.empty()) return;
  work_ = work_of(pairs_among({0, rows.sequence.kv_length}), true) * static_cast<float>(items);
  const KeySource source(*problem_, s);
  key_heads.for_each(stripe,
                     [&](Range heads) { source.prefetch({next.keys}, heads, true, lookahead_); });
  if (schedule_ != Schedule::kDecode) {
    prefetch(problem_->args.q, s, next.heads, {0, s.q_length});
    prefetch(problem_->args.out, s, next.heads, {0, s.q_length});
    prefetch_mask(s, next.heads, {0, s.q_length}, next.keys);
  }
  lookahead_.cut_into(blocking_.streams);
}

void Scorer::prefetch(const attnc_tensor& t, const Sequence& s, Range heads, Range queries) {
  heads.for_each(are_adjacent(t, kHead) ? heads.size() : 1, [&](Range some) {
    lookahead_.add({row_of(t, s.q_batch, some.begin, s.q_start + queries.begin), queries.size(),
                    stride_bytes(t, kRow), some.size() * row_bytes(t)});
  });
}

void Scorer::prefetch_mask(const Sequence& s, Range heads, Range queries, Range keys) {
  if (!visibility_.has_read_bias()) return;
  const attnc_tensor mask = broadcast(problem_->args.mask);
  if (mask.strides[kRow] == 0 || mask.strides[kColumn] == 0) return;
  if (mask.strides[kHead] == 0) heads.end = heads.begin + 1;
  const int64_t size = element_size(mask.dtype);
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    const std::byte* const first = row_of(mask, s.index, problem_->name_of(head), queries.begin);
    lookahead_.add({first + (keys.begin * size), queries.size(), mask.strides[kRow] * size,
                    keys.size() * size});
  }
}

// Between two items lie the output of one and the queries of the next. They are as tall as the
// item, so they are spread over the last of its work, which under a causal mask takes several
// blocks.
void Scorer::prefetch_rows(const Item& next, Range block, float pairs_in_block, Range keys) {
  constexpr int64_t kKeysToHideARow = 192;
  const float after = pairs_among({block.end, keys.end});
  const auto window = static_cast<float>(rows.count * kKeysToHideARow);
  if (after >= window) return;
  const float span = std::clamp(pairs_among(keys), 1.0f, window);
  const auto add = [&](const attnc_tensor& t, const Sequence& s, Range heads, Range queries) {
    const auto before = [&](float pairs) {
      const float part = std::min(pairs / span, 1.0f);
      return queries.end - static_cast<int64_t>(part * static_cast<float>(queries.size()));
    };
    prefetch(t, s, heads, {before(after + pairs_in_block), before(after)});
  };
  add(problem_->args.out, rows.sequence, rows.head_range, rows.query_range());
  add(problem_->args.q, next.sequence, next.heads, next.queries());
}

// A weight that is not finite spoils the whole of its row, and a component of a key's row spoils
// that component in the whole of a tile. So the first column and each tile's first row tell.
bool Scorer::is_spoilt(const Partial& partial) const {
  const auto row = [&](int64_t r) { return partial.values + (r * partial.stride); };
  bool finite = true;
  for (int64_t r = 0; r < rows.count && partial.stride > 0; ++r) finite &= are_finite(row(r), 1);
  for (int64_t head = rows.key_heads.begin; head < rows.key_heads.end; ++head) {
    rows.reading(head).for_each(blocking_.tile_rows, [&](Range tall) {
      tall.for_each(blocking_.edge_rows,
                    [&](Range low) { finite &= are_finite(row(low.begin), partial.stride); });
    });
  }
  return !finite;
}

void Scorer::score(const Tile& tile, float* derivatives) {
  const int64_t first = tile.rows.begin;
  const abi::Operand queries = queries_.from(first);
  const Extent extent = extent_of(tile, tile.keys);
  call(score_, {.queries = queries.staged,
                .query_scales = queries.scales,
                .keys = schedule_ == Schedule::kStaged ? block_.keys.in_strips(tile.keys.begin)
                                                       : block_.keys.in_place(tile.keys.begin),
                .ahead = share_of_lookahead(tile, selection_.signature.dim),
                .scores = scores_,
                .rows = extent.rows,
                .vectors = extent.vectors,
                .dim = i32(selection_.signature.dim),
                .scratch = decode_scratch_});
  if (centres_) add_centre_scores(tile);
  int32_t steps = steps_.taken | (tile.steps & ~abi::kBand);
  if (problem_->distance_bias) {
    // The dense mask comes last, since a further bias would bring back the keys that it hides.
    adjust(visibility_.biased_by_distance(tile), tile.keys, steps | abi::kBias, nullptr);
    steps &= abi::kBias;
  }
  if (steps != 0) adjust(tile, tile.keys, steps, derivatives);
  if ((tile.steps & abi::kBand) != 0) hide_outside_band(tile);
  if (careful_) hidden_.note(tile.rows, tile.keys, scores_, is_short());
}

// The band is the last step, and hides nothing in the vectors that all the rows see.
void Scorer::hide_outside_band(const Tile& tile) {
  const Range seen = rows.seen_by_all(tile.rows);
  const int64_t end = visibility_.above(tile.keys.end);
  const int64_t left = std::clamp(visibility_.above(seen.begin), tile.keys.begin, end);
  const int64_t right = std::clamp(visibility_.below(seen.end), left, end);
  for (const Range fringe : {Range{tile.keys.begin, left}, Range{right, end}}) {
    if (!fringe.empty()) adjust(tile, fringe, abi::kBand, nullptr);
  }
}

abi::AdjustArgs Scorer::adjust_args(const Tile& tile, Range keys, int32_t steps) const {
  const int64_t first = tile.rows.begin;
  const Extent extent = extent_of(tile, keys);
  return {
      .scores = scores_ + ((keys.begin - tile.keys.begin) * (is_short() ? abi::kShortStride : 1)),
      .inputs = spec_inputs_,
      .positions = rows.positions + first,
      .heads = rows.head_names + first,
      .band_begins = rows.band_begins + first,
      .band_ends = rows.band_ends + first,
      .slopes = rows.slopes + first,
      .mask_slopes = rows.mask_slopes + first,
      .bias = tile.bias,
      .params = problem_->params(*selection_.backend.library),
      .keys = tile.key_positions,
      .steps = {steps, steps_.arguments},
      .sequence = rows.sequence.facts(),
      .bias_stride = tile.bias_stride,
      .rows = extent.rows,
      .vectors = extent.vectors,
      .first_key = i32(keys.begin),
      .keeps_inputs = spec_inputs_ ? 1 : 0};
}

void Scorer::adjust(const Tile& tile, Range keys, int32_t steps, float* derivatives) {
  // The band of chosen keys is of places in their block, so it takes the plain kernel.
  const bool chosen = tile.key_positions && steps != abi::kBand;
  const auto forward = chosen ? kernels_.adjust_chosen : tile_steps_->adjust;
  abi::AdjustArgs args = adjust_args(tile, keys, steps);
  args.derivatives = derivatives;
  call(derivatives ? kernels_.backward.adjust : forward, args);
}

void Scorer::softmax(const Tile& tile, const Partial& partial) {
  const Extent extent = extent_of(tile, tile.keys);
  call(softmax_, {.scores = scores_,
                  .max = partial.max + tile.rows.begin,
                  .sum = partial.sum + tile.rows.begin,
                  .rescale = rescale_,
                  .spare = spare_,
                  .rows = extent.rows,
                  .vectors = extent.vectors,
                  .headroom = headroom_});
}

void* Scorer::as_words(const Tile& tile, float* weights, const float* value_ranges) {
  if (arithmetic_ == Arithmetic::f32) return weights;
  call(kernels_.quantisers[arithmetic_].quantise_weights,
       {weights, weight_words_, value_ranges, weight_scales_, spare_, i32(tile.rows.size()),
        vectors_of(tile)});
  return weight_words_;
}

void Scorer::find_max_and_sum(const Partial& partial, KeyBlock::Use use) {
  reset(partial, true);
  for_each_tile({0, rows.sequence.kv_length}, use, nullptr, [&](const Tile& tile) {
    score(tile);
    softmax(tile, partial);
  });
}

void Scorer::drop(const Tile& tile, float* kept) const {
  const Extent extent = extent_of(tile, tile.keys);
  call(tile_steps_->drop, {.weights = scores_,
                           .kept = kept,
                           .streams = rows.streams[tile.rows.begin].data(),
                           .factor = problem_->dropout_factor(),
                           .threshold = problem_->dropout_threshold(),
                           .rows = extent.rows,
                           .vectors = extent.vectors,
                           .first_key = i32(tile.keys.begin)});
}

}  // namespace attnc::runtime
