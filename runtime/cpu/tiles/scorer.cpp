#include "runtime/cpu/tiles/scorer.h"

#include <cmath>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

Lookahead make_lookahead(Arena& arena, const Selection& selection, int64_t max_rows) {
  const int64_t widest =
      std::max(selection.signature.dim, selection.signature.value_dim) * element_size(ATTNC_F32);
  const int64_t capacity = (max_rows + selection.largest(&abi::Blocking::key_block)) *
                           ceil_div(widest, Lookahead::kChunk);
  return {arena.take<uintptr_t>(capacity, 2), capacity};
}

}  // namespace

Scorer::Scorer(Arena& arena, const Selection& selection, int64_t max_rows, const Problem* problem)
    : rows(arena, max_rows),
      selection_(selection),
      kernels_(*selection.backend.kernels),
      problem_(problem),
      block_(arena, selection),
      pointers_(arena.take<const void*>(max_rows)),
      query_stride_(abi::odd_lines(selection.signature.dim)),
      queries_(arena.take<float>(max_rows, query_stride_)),
      scores_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows), abi::kScoreStride)),
      rescale_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))),
      lookahead_(make_lookahead(arena, selection, max_rows)),
      visibility_(arena, selection, problem, rows),
      spare_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))) {}

void Scorer::begin(abi::Kernel<abi::ScoreArgs> score, const abi::Blocking& blocking,
                   bool in_place) {
  const attnc_attention_args& args = problem_->args;
  score_ = score;
  blocking_ = blocking;
  in_place_ = in_place;
  headroom_ = headroom_for(rows.sequence.kv_length + 1);
  source_ = {problem_, rows.sequence, rows.head_range.begin / problem_->extents.group()};
  query_factor_ = problem_->query_factor();
  steps_ = problem_->steps(*selection_.backend.library, query_factor_);
  stage(args.q, queries_, query_factor_);
}

abi::Rows Scorer::locate(const attnc_tensor& tensor) {
  rows.locate(tensor, rows.sequence.q_batch, rows.sequence.q_start, pointers_);
  return pointers_;
}

void Scorer::stage(const attnc_tensor& tensor, float* tile, float factor) {
  const int32_t width = i32(tensor.shape[kColumn]);
  call(kernels_.widen[kernel_type(tensor.dtype)], {.rows = locate(tensor),
                                                   .tile = tile,
                                                   .factor = factor,
                                                   .stride = abi::odd_lines(width),
                                                   .count = i32(rows.count),
                                                   .width = width});
}

void Scorer::reset(const Partial& partial, bool first) const {
  partial.clear(rows.count);
  const float* const sinks = problem_->args.sinks;
  for (int64_t r = 0; first && sinks && r < rows.count; ++r) {
    partial.set_logit(r, sinks[rows.heads[r]], headroom_);
  }
}

void Scorer::enter(Range block, Range keys, const Item* next) {
  block_.load(source_, block, in_place_);
  tile_pairs_ = static_cast<float>(rows.count * block.size());
  lookahead_.clear();
  if (!blocking_.prefetch) return;
  if (block.end < keys.end) {
    source_.prefetch(keys.piece(block.end / blocking_.key_block, blocking_.key_block), lookahead_);
  } else if (next) {
    prefetch_next_item(*next);
  }
  lookahead_.level();
}

// Between two items lie the output of one, and the queries and first keys of the next.
void Scorer::prefetch_next_item(const Item& next) {
  const int64_t group = next.heads.size();
  const auto add = [&](size_t stream, const attnc_tensor& t, const Sequence& s, Range heads,
                       Range queries) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      lookahead_.add(stream, {row_of(t, s.q_batch, head, s.q_start + queries.begin), queries.size(),
                              t.strides[kRow] * element_size(t.dtype), row_bytes(t)});
    }
  };
  const Sequence& s = next.sequence;
  const Range queries = {next.rows.begin / group, ceil_div(next.rows.end, group)};
  add(0, problem_->args.out, rows.sequence, rows.head_range,
      {rows.queries[0], rows.queries[rows.count - 1] + 1});
  add(1, problem_->args.q, s, next.heads, queries);

  const Range keys =
      next.keys & Range{problem_->band(s, s.q_offset + queries.begin).begin, s.kv_length};
  KeySource{problem_, s, next.heads.begin / group}.prefetch(
      keys.piece(keys.begin / blocking_.key_block, blocking_.key_block), lookahead_);
}

abi::Lookahead Scorer::share_of_lookahead(const Tile& tile) {
  return lookahead_.take(static_cast<float>(tile.rows.size() * tile.keys.size()) /
                         (2 * tile_pairs_));
}

void Scorer::score(const Tile& tile, float* derivatives) {
  const int64_t first = tile.rows.begin;
  call(score_, {.queries = queries_ + (first * query_stride_),
                .keys = block_.keys.in_strips(tile.keys.begin),
                .ahead = share_of_lookahead(tile),
                .scores = scores_,
                .rows = i32(tile.rows.size()),
                .vectors = vectors_of(tile),
                .dim = i32(selection_.signature.dim)});
  if ((steps_.taken | tile.steps) == 0) return;
  call(derivatives ? kernels_.backward.adjust : kernels_.adjust,
       {.scores = scores_,
        .derivatives = derivatives,
        .positions = rows.positions + first,
        .heads = rows.head_names + first,
        .band_begins = rows.band_begins + first,
        .band_ends = rows.band_ends + first,
        .slopes = rows.slopes + first,
        .bias = tile.bias,
        .params = problem_->params(*selection_.backend.library),
        .steps = {steps_.taken | tile.steps, steps_.arguments},
        .bias_stride = tile.bias_stride,
        .rows = i32(tile.rows.size()),
        .vectors = vectors_of(tile),
        .batch = i32(rows.sequence.index),
        .first_key = i32(tile.keys.begin)});
}

void Scorer::softmax(const Tile& tile, const Partial& partial) {
  call(kernels_.softmax, {.scores = scores_,
                          .max = partial.max + tile.rows.begin,
                          .sum = partial.sum + tile.rows.begin,
                          .rescale = rescale_,
                          .spare = spare_,
                          .rows = i32(tile.rows.size()),
                          .vectors = vectors_of(tile),
                          .headroom = headroom_});
}

void Scorer::find_max_and_sum(const Partial& partial) {
  reset(partial, true);
  for_each_tile({0, rows.sequence.kv_length}, nullptr, [&](const Tile& tile) {
    score(tile);
    softmax(tile, partial);
  });
}

void Scorer::drop(const Tile& tile, float* kept) const {
  const double rate = problem_->args.dropout;
  call(kernels_.drop, {.weights = scores_,
                       .kept = kept,
                       .streams = rows.streams[tile.rows.begin].data(),
                       .factor = rate == 1 ? 0 : static_cast<float>(1 / (1 - rate)),
                       .threshold = i32(static_cast<int64_t>(std::ldexp(rate, 31)) - 1),
                       .rows = i32(tile.rows.size()),
                       .vectors = vectors_of(tile),
                       .first_key = i32(tile.keys.begin)});
}

}  // namespace attnc::runtime
