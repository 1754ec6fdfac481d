// Random calls of attention and of what takes its arguments.
#include <cmath>

#include "runtime/base/tensor.h"
#include "tests/fuzz/scene.h"
#include "tools/reference/gradient.h"
#include "tools/reference/head.h"

namespace attnc::test {
namespace {

/// Which layouts a call takes.
struct Takes {
  bool ragged_queries = true, caches = true, dropout = true;
};

/// Sound extents, from which the tensors may stray.
struct Draw {
  Draw(Scene& s, Takes takes)
      : batch(s.pick(0, 7) == 0 ? 0 : s.pick(1, 3)),
        kv_heads(s.pick(1, 2)),
        heads(kv_heads * s.pick({1, 1, 2, 3, 0})),
        queries(s.pick({1, 2, 3, 5, 19, 0})),
        keys(s.pick({1, 2, 7, 9, 16, 33, 0})),
        dim(s.pick({1, 3, 8, 17, 32})),
        value_dim(s.sometimes() ? s.pick(1, 9) : dim),
        type(s.pick({ATTNC_F32, ATTNC_F32, ATTNC_F16, ATTNC_BF16})),
        cache(s.sometimes() ? s.pick({ATTNC_F32, ATTNC_BF16, takes.caches ? ATTNC_I8 : ATTNC_F16})
                            : type),
        q_batch(batch) {
    if (takes.ragged_queries && batch > 0 && s.sometimes()) {
      args.sequences = s.or_extreme(batch);
      args.q_starts = s.starts(batch, queries);
      q_batch = 1;
    }
    args.q = s.input(type, by_query(dim));
    draw_keys(s, takes);
    draw_options(s);
    if (takes.dropout && s.sometimes())
      args.dropout = s.or_fault(0.25, {1.0, -0.1, 1.5, double{NAN}});
    args.dropout_seed = s.pick(0, 255);
    s.vary_size(args);
  }

  Shape by_query(int64_t columns) const { return {q_batch, heads, queries, columns}; }

  void draw_keys(Scene& s, Takes takes) {
    by_key = {batch, kv_heads, keys, dim};
    bool with_lengths = s.sometimes();
    if (takes.caches && s.sometimes()) {
      by_key = {3, kv_heads, s.pick({1, 4, 16}), dim};
      args.pages_per_sequence = s.or_extreme(2);
      args.page_table = s.list(2 * batch, 0, 2);
      keys = 2 * by_key[2];
      with_lengths = true;
    } else if (s.sometimes()) {
      by_key[0] = 1;
      args.kv_starts = s.starts(batch, keys);
      with_lengths = s.or_fault(false, {true});
    }
    if (with_lengths) args.kv_lengths = s.list(batch, 0, keys);
    const auto [pages, kv, length, width] = by_key;
    const bool quantised = cache == ATTNC_I8;
    args.k = s.input(cache, by_key, quantised ? 25 : 1);
    args.v = s.input(cache, {pages, kv, length, value_dim}, quantised ? 25 : 1);
    if (!s.or_fault(quantised, {!quantised})) return;
    args.k_scales = s.input(ATTNC_F32, {pages, kv, length, 1}, 0.04);
    args.v_scales = s.input(ATTNC_F32, {pages, kv, length, 1}, 0.04);
  }

  void draw_options(Scene& s) {
    args.causal = s.pick({0, 1, -7});
    if (s.sometimes()) {
      args.has_scale = s.or_fault(1, {0});
      args.scale = s.or_fault(s.pick({0.1f, -0.3f, 0.0f}), {NAN, INFINITY});
    }
    if (s.sometimes()) args.tolerance = s.or_fault(0.01f, {-1.0f, 2.0f, NAN});
    if (s.sometimes()) args.softcap = s.or_fault(2.0f, {-1.0f, NAN, INFINITY, 1e-40f});
    if (s.sometimes()) {
      args.has_window = s.or_fault(1, {0});
      args.window_left = s.or_extreme(s.pick(-1, 9));
      args.window_right = s.or_extreme(s.pick(-1, 9));
    }
    if (s.sometimes()) {
      args.has_q_offset = s.or_fault(1, {0});
      args.q_offset = s.or_extreme(s.pick(-4, 30));
    } else if (s.sometimes()) {
      args.q_offsets = s.list(batch, -4, 30);
    }
    if (s.sometimes()) args.alibi_slopes = s.reals(heads, 0.05f);
    if (s.sometimes()) args.sinks = s.reals(heads, 2);
    if (!s.sometimes()) return;
    by_pair = {batch, heads, queries, keys};
    for (int64_t& extent : by_pair) extent = s.sometimes() ? 1 : extent;
    // One mask for all of a ragged batch could be a packed one, which is refused.
    if (args.q_starts || args.kv_starts) by_pair[0] = s.or_fault(batch, {int64_t{1}});
    args.mask = s.input(s.pick({ATTNC_BOOL, ATTNC_F32, ATTNC_F16, ATTNC_BF16}), by_pair);
  }

  void draw_results(Scene& s) {
    args.out = s.output(type, by_query(value_dim));
    if (s.sometimes()) args.lse = s.output(ATTNC_F32, by_query(1));
  }

  int64_t batch, kv_heads, heads, queries, keys, dim, value_dim;
  attnc_dtype type, cache;
  int64_t q_batch;
  Shape by_key{}, by_pair{};
  AttentionArgs args;
};

/// Calls `visit(row, head, i)` with the reference's result for each query, which has no values.
template <class Visit>
void for_each_row(AttentionArgs args, Visit visit) {
  args.v = {};
  for (int64_t b = 0; b < reference::sequence_count(args); ++b) {
    for (int64_t h = 0; h < args.q.shape[1]; ++h) {
      const reference::Head head(args, b, h);
      for (int64_t i = 0; i < head.q_length(); ++i)
        visit(reference::attend(args, {}, b, h, i), head, i);
    }
  }
}

}  // namespace

bool call_attention(Scene& s) {
  Draw d(s, {});
  d.draw_results(s);
  const Options options = s.options();
  const bool planned = s.sometimes();
  const auto missing = s.or_fault<size_t>(0, {1, 64});
  if (!s.answers([&] {
        if (!planned) return attnc_attention(&d.args, &options);
        attnc_plan* plan = nullptr;
        attnc_status status = attnc_plan_create(&d.args, &options, &plan);
        if (status != ATTNC_OK) return status;
        const size_t size = attnc_plan_workspace_size(plan) - missing;
        status = attnc_plan_run(plan, &d.args, s.outputs.bytes(size), size);
        attnc_plan_destroy(plan);
        return status;
      })) {
    return false;
  }
  const auto [output, lse] = reference::compare(d.args);
  Scene::require_close(output, tolerance(d.args.q.dtype, options), "the output");
  Scene::require_close(lse, tolerance(ATTNC_F32, options), "the log-sum-exp");
  return true;
}

bool call_backward(Scene& s) {
  Draw d(s, {.caches = s.or_fault(false, {true})});
  AttentionArgs& a = d.args;
  a.out = s.inputs.poisoned(d.type, d.by_query(d.value_dim));
  a.lse = s.inputs.poisoned(ATTNC_F32, d.by_query(1));
  const attnc_status forward = attnc_attention(&a, nullptr);
  a.lse = s.or_fault(a.lse, {{}, a.out.shape[3] == 1 ? a.lse : a.out});

  GradientArgs g;
  g.d_out = s.input(d.type, d.by_query(d.value_dim));
  if (s.sometimes()) g.d_lse = s.input(ATTNC_F32, d.by_query(1));
  if (!s.sometimes()) g.d_q = s.output(d.type, d.by_query(d.dim));
  if (!s.sometimes()) g.d_k = s.output(d.cache, d.by_key);
  if (!s.sometimes())
    g.d_v = s.output(d.cache, {d.by_key[0], d.by_key[1], d.by_key[2], d.value_dim});
  if (s.or_fault(runtime::is_float(a.mask.dtype), {true}))
    g.d_mask = s.output(ATTNC_F32, d.by_pair);
  if (s.or_fault(a.sinks != nullptr, {true}))
    g.d_sinks = static_cast<float*>(s.outputs.bytes((d.heads + 1) * sizeof(float)));
  s.vary_size(g);
  const Options options = s.options();
  if (!s.answers([&] { return attnc_attention_backward(&a, &g, &options); })) return false;
  if (forward != ATTNC_OK) throw std::logic_error("only the forward pass was refused");
  // Over one or two keys the gradients may nearly cancel, so d_out sets the scale of the error too.
  reference::Distance distance = reference::compare_gradients(a, g);
  for (const double each : values_of(g.d_out)) distance.add(each, each);
  Scene::require_close(distance, tolerance(std::max(a.q.dtype, a.k.dtype), options), "a gradient");
  return true;
}

bool call_weights(Scene& s) {
  const Draw d(s, {.ragged_queries = s.or_fault(false, {true})});
  WeightsArgs wanted;
  const bool some_rows = d.queries > 0 && s.sometimes();
  if (some_rows) wanted.rows = s.list(4, 0, d.queries - 1);
  wanted.weights = s.output(ATTNC_F32, {d.batch, d.heads, some_rows ? 4 : d.queries, d.keys});
  s.vary_size(wanted);
  const Options options = s.options();
  if (!s.answers([&] { return attnc_attention_weights(&d.args, &wanted, &options); })) return false;
  reference::Distance distance;
  for_each_row(d.args, [&](reference::Row row, const reference::Head& head, int64_t i) {
    row.weights.resize(wanted.weights.shape[3]);
    for (int64_t r = 0; r < wanted.weights.shape[2]; ++r) {
      if ((some_rows ? wanted.rows[r] : r) != i) continue;
      const std::vector<double> weights = head.by_query(wanted.weights, r);
      for (size_t j = 0; j < weights.size(); ++j) distance.add(weights[j], row.weights[j]);
    }
  });
  Scene::require_close(distance, tolerance(wanted.weights.dtype), "a weight");
  return true;
}

bool call_statistics(Scene& s) {
  const Draw d(s, {.dropout = s.or_fault(false, {true})});
  StatisticsArgs wanted;
  wanted.entropy = s.output(ATTNC_F32, d.by_query(1));
  wanted.distance = s.output(ATTNC_F32, d.by_query(1));
  s.vary_size(wanted);
  const Options options = s.options();
  if (!s.answers([&] { return attnc_attention_statistics(&d.args, &wanted, &options); }))
    return false;
  reference::Distance errors;
  for_each_row(d.args, [&](const reference::Row& row, const reference::Head& head, int64_t i) {
    double entropy = 0;
    double distance = 0;
    for (int64_t j = 0; j < std::ssize(row.weights); ++j) {
      const double p = row.weights[j];
      entropy -= p == 0 ? 0 : p * std::log(p);
      distance += p * static_cast<double>(std::abs(head.position(i) - j));
    }
    if (wanted.entropy.data) errors.add(head.by_query(wanted.entropy, i)[0], entropy);
    if (wanted.distance.data) errors.add(head.by_query(wanted.distance, i)[0], distance);
  });
  Scene::require_close(errors, tolerance(ATTNC_F32), "a statistic");
  return true;
}

bool call_merge(Scene& s) {
  const Shape shape = {s.pick(0, 2), s.pick(1, 2), s.pick({1, 3, 70}), s.pick({1, 5, 16, 0})};
  const Shape sums = {shape[0], shape[1], shape[2], 1};
  const attnc_dtype type = s.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16});
  const std::array outs = {s.input(type, shape), s.input(type, shape), attnc_tensor{}};
  const std::array lses = {s.input(ATTNC_F32, sums), s.input(ATTNC_F32, sums), attnc_tensor{}};
  MergeArgs args;
  args.parts = s.or_extreme(s.pick(1, 2));
  args.outs = s.or_fault(outs.data(), {static_cast<const attnc_tensor*>(nullptr)});
  args.lses = lses.data();
  args.out = s.output(type, shape);
  args.lse = s.output(ATTNC_F32, sums);
  s.vary_size(args);
  const Options options = s.options();
  if (!s.answers([&] { return attnc_merge(&args, &options); })) return false;
  reference::Distance distance;
  for_each_index(args.out.shape, [&](int64_t b, int64_t h, int64_t i, int64_t x) {
    double total = 0;
    double weighted = 0;
    for (int64_t p = 0; p < args.parts; ++p) {
      const double weight = std::exp(reference::at(lses.at(p), b, h, i, 0));
      total += weight;
      weighted += weight * reference::at(outs.at(p), b, h, i, x);
    }
    distance.add(reference::at(args.out, b, h, i, x), weighted / total);
    if (args.lse.data) distance.add(reference::at(args.lse, b, h, i, 0), std::log(total));
  });
  Scene::require_close(distance, tolerance(args.out.dtype), "the merge");
  return true;
}

}  // namespace attnc::test
