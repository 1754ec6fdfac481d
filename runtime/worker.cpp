#include "runtime/worker.h"

#include <cmath>
#include <utility>

#include "runtime/tensor.h"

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

Worker::Worker(Arena& arena, const Selection& selection, int64_t max_rows, const Problem* problem)
    : rows(arena, max_rows),
      total(arena, max_rows, selection.backend.padded(selection.signature.value_dim)),
      part(arena, max_rows, total.stride),
      selection_(selection),
      kernels_(*selection.backend.kernels),
      problem_(problem),
      block_(arena, selection),
      lookahead_(make_lookahead(arena, selection, max_rows)),
      visibility_(arena, selection, problem, rows),
      query_stride_(selection.backend.padded(selection.signature.dim)),
      pointers_(arena.take<const void*>(max_rows)),
      queries_(arena.take<float>(max_rows, query_stride_)),
      scores_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows), abi::kScoreStride)),
      rescale_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))),
      spare_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))) {}

void Worker::begin(const abi::Products& products) {
  const attnc_attention_args& args = problem_->args;
  const Sequence& sequence = rows.sequence;
  products_ = &products;
  headroom_ = headroom_for(sequence.kv_length + 1);
  source_ = {problem_, sequence, rows.head_range.begin / problem_->extents.group()};

  // The scale goes where it cannot overflow: into the queries if it shrinks, or else the scores.
  const bool shrinks = std::abs(problem_->scale) <= 1;
  steps_ = (shrinks ? 0 : abi::kScale) | (args.softcap != 0 ? abi::kSoftcap : 0) |
           (selection_.backend.library->has_score ? abi::kScore : 0) |
           (args.alibi_slopes ? abi::kAlibi : 0);
  rows.locate(args.q, sequence.q_batch, sequence.q_start, pointers_);
  call(kernels_.widen[kernel_type(args.q.dtype)], {.rows = pointers_,
                                                   .tile = queries_,
                                                   .factor = shrinks ? problem_->scale : 1,
                                                   .stride = i32(query_stride_),
                                                   .count = i32(rows.count),
                                                   .width = i32(selection_.signature.dim)});
}

void Worker::reset(const Partial& partial, bool first) const {
  partial.clear(rows.count);
  const float* const sinks = problem_->args.sinks;
  for (int64_t r = 0; first && sinks && r < rows.count; ++r) {
    partial.set_logit(r, sinks[rows.heads[r]], headroom_);
  }
}

template <class Visit>
void Worker::for_each_tile(Range keys, const Item* next, Visit visit) {
  const abi::Blocking& blocking = products_->blocking;
  const Range band = rows.seen_by_any(rows.all());
  if ((keys & band).empty()) return;
  // In whole vectors, so that what pads a tile does not depend on the item that the tile is in.
  keys = keys & Range{round_down(band.begin, kernels_.lanes),
                      std::min(round_up(band.end, kernels_.lanes), rows.sequence.kv_length)};
  keys.for_pieces(blocking.key_block, [&](Range block) {
    if (visibility_.glance(rows.all(), block) == abi::kHidden) return;
    bool entered = false;
    rows.all().for_pieces(blocking.tile_rows, [&](Range tall) {
      const abi::Visibility seen = visibility_.glance(tall, block);
      if (seen == abi::kHidden) return;
      // Where an edge crosses the block, lower tiles follow it more closely.
      tall.for_pieces(seen == abi::kMixed ? blocking.edge_rows : blocking.tile_rows,
                      [&](Range low) {
                        const Tile tile = visibility_.trim(low, block);
                        if (tile.keys.empty()) return;
                        if (!std::exchange(entered, true)) enter(block, keys, next);
                        visit(tile);
                      });
    });
  });
}

void Worker::enter(Range block, Range keys, const Item* next) {
  const abi::Blocking& blocking = products_->blocking;
  block_.load(source_, block, selection_.is_decode(*products_));
  tile_pairs_ = static_cast<float>(rows.count * block.size());
  lookahead_.clear();
  if (!next || !blocking.prefetch) return;
  if (block.end < keys.end) {
    source_.announce(keys.piece(block.end / blocking.key_block, blocking.key_block), lookahead_);
  } else {
    announce_changeover(*next);
  }
  lookahead_.level();
}

// Between two items lie the output of one, and the queries and first keys of the next.
void Worker::announce_changeover(const Item& next) {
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

  const int64_t key_block = products_->blocking.key_block;
  const Range keys =
      next.keys & Range{problem_->band(s, s.q_offset + queries.begin).begin, s.kv_length};
  KeySource{problem_, s, next.heads.begin / group}.announce(
      keys.piece(keys.begin / key_block, key_block), lookahead_);
}

abi::Lookahead Worker::share_of_lookahead(const Tile& tile) {
  return lookahead_.take(static_cast<float>(tile.rows.size() * tile.keys.size()) /
                         (2 * tile_pairs_));
}

void Worker::fold(Range keys, const Partial& partial, const Item& next) {
  for_each_tile(keys, &next, [&](const Tile& tile) {
    score(tile);
    softmax(tile, partial);
    weigh(tile, partial);
  });
}

void Worker::score(const Tile& tile) {
  const int64_t first = tile.rows.begin;
  call(products_->score, {.queries = queries_ + (first * query_stride_),
                          .keys = block_.keys(tile.keys.begin),
                          .ahead = share_of_lookahead(tile),
                          .scores = scores_,
                          .rows = i32(tile.rows.size()),
                          .vectors = vectors_of(tile),
                          .dim = i32(selection_.signature.dim)});
  if ((steps_ | tile.steps) == 0) return;
  call(kernels_.adjust, {.scores = scores_,
                         .positions = rows.positions + first,
                         .heads = rows.head_names + first,
                         .band_begins = rows.band_begins + first,
                         .band_ends = rows.band_ends + first,
                         .slopes = rows.slopes + first,
                         .bias = tile.bias,
                         .params = problem_->params(*selection_.backend.library),
                         .scale = problem_->scale,
                         .softcap = problem_->args.softcap,
                         .steps = steps_ | tile.steps,
                         .bias_stride = tile.bias_stride,
                         .rows = i32(tile.rows.size()),
                         .vectors = vectors_of(tile),
                         .batch = i32(rows.sequence.index),
                         .first_key = i32(tile.keys.begin)});
}

void Worker::softmax(const Tile& tile, const Partial& partial) {
  call(kernels_.softmax, {.scores = scores_,
                          .max = partial.max + tile.rows.begin,
                          .sum = partial.sum + tile.rows.begin,
                          .rescale = rescale_,
                          .spare = spare_,
                          .rows = i32(tile.rows.size()),
                          .vectors = vectors_of(tile),
                          .headroom = headroom_});
}

void Worker::weigh(const Tile& tile, const Partial& partial) {
  call(products_->weigh, {.weights = scores_,
                          .values = block_.values(tile.keys.begin),
                          .ahead = share_of_lookahead(tile),
                          .rescale = rescale_,
                          .output = partial.values + (tile.rows.begin * partial.stride),
                          .rows = i32(tile.rows.size()),
                          .keys = i32(tile.keys.size()),
                          .dim = i32(selection_.signature.value_dim)});
}

void Worker::finish(const Partial& partial) {
  const attnc_attention_args& args = problem_->args;
  const Sequence& sequence = rows.sequence;
  rows.locate(args.out, sequence.q_batch, sequence.q_start, pointers_);
  partial.normalize(kernels_, pointers_, args.out.dtype, rows.count,
                    selection_.signature.value_dim);
  if (!is_present(args.lse)) return;
  for (int64_t r = 0; r < rows.count; ++r) {
    scalar_of(args.lse, sequence.q_batch, rows.heads[r], sequence.q_start + rows.queries[r]) =
        partial.log_sum_exp(r, headroom_);
  }
}

// The first pass finds each row's maximum and sum. Against that maximum, the second pass makes
// every block's weights comparable.
void Worker::sweep_weights(const std::function<void(const Tile&, const float*)>& visit) {
  const Range keys = {0, rows.sequence.kv_length};
  reset(total, true);
  for_each_tile(keys, nullptr, [&](const Tile& tile) {
    score(tile);
    softmax(tile, total);
  });
  reset(part, false);
  std::copy_n(total.max, rows.count, part.max);
  for_each_tile(keys, nullptr, [&](const Tile& tile) {
    score(tile);
    softmax(tile, part);
    visit(tile, scores_);
  });
}

void Worker::write_weights(const void* const* out, attnc_dtype type) {
  sweep_weights([&](const Tile& tile, const float* weights) {
    for (int64_t r = 0; r < tile.rows.size(); ++r) {
      pointers_[r] = static_cast<const std::byte*>(out[tile.rows.begin + r]) +
                     (tile.keys.begin * element_size(type));
    }
    call(kernels_.narrow[kernel_type(type)], {.tile = weights,
                                              .divisors = total.sum + tile.rows.begin,
                                              .rows = pointers_,
                                              .stride = abi::kScoreStride,
                                              .count = i32(tile.rows.size()),
                                              .width = i32(tile.keys.size())});
  });
}

}  // namespace attnc::runtime
