// Random calls of the layer, through pruning and a cache.
#include <cmath>

#include "tests/fuzz/scene.h"
#include "tools/reference/layer.h"

namespace attnc::test {
namespace {

attnc_matrix draw_matrix(Scene& s, attnc_dtype type, int64_t rows, int64_t columns) {
  const attnc_tensor t = s.input(type, {1, 1, rows, columns}, 1 / std::sqrt(columns));
  const bool is_there = t.shape[0] > 0 && t.shape[1] > 0;
  return {is_there ? t.data : nullptr, t.dtype, t.shape[2], t.shape[3], t.strides[2], t.strides[3]};
}

LayerConfig draw_config(Scene& s, int64_t heads, int64_t d_model) {
  const int64_t kv_heads = s.pick({heads, int64_t{1}});
  const int64_t dim = s.pick({2, 6, 32});
  const int64_t rows = (heads + (2 * kv_heads)) * dim;
  const attnc_dtype type = s.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16});
  LayerConfig config;
  config.heads = s.or_extreme(heads);
  config.kv_heads = s.or_extreme(kv_heads);
  config.head_dim = s.or_extreme(dim);
  config.qkv_weight = draw_matrix(s, type, rows, d_model);
  config.proj_weight = draw_matrix(s, type, d_model, heads * dim);
  if (s.sometimes()) config.qkv_bias = draw_matrix(s, type, 1, rows);
  if (s.sometimes()) config.proj_bias = draw_matrix(s, ATTNC_F32, 1, d_model);
  config.rotary = s.or_fault<int32_t>(s.pick({0, 1, 2}), {3, -1});
  if (s.or_fault(config.rotary != 0 && s.sometimes(), {true})) {
    config.rotary_dim = s.or_extreme(2);
    config.rotary_base = s.or_fault(50.0f, {-1.0f, NAN, INFINITY});
  }
  if (s.sometimes()) config.gates = s.reals(heads, 1);
  s.vary_size(config);
  return config;
}

}  // namespace

bool call_layer(Scene& s) {
  const int64_t heads = s.pick(1, 3);
  const int64_t d_model = s.pick({1, 5, 18});
  LayerConfig config = draw_config(s, heads, d_model);
  const int32_t* const removed = heads > 1 && s.sometimes() ? s.list(1, 0, heads - 1) : nullptr;

  const int64_t batch = s.pick(1, 2);
  const int64_t length = s.pick({1, 3, 9, 0});
  LayerArgs args;
  args.starts = s.sometimes() ? s.starts(batch, length) : nullptr;
  args.batch = s.or_fault(batch, {int64_t{-1}, INT64_MAX});
  args.length = s.or_fault(length, {int64_t{-1}, INT64_MAX});
  const Shape shape = {1, args.starts ? 1 : batch, length, d_model};
  args.x =
      s.or_fault<float*>(static_cast<float*>(s.inputs.normal(ATTNC_F32, shape).data), {nullptr});
  args.y = s.dense_output(shape);
  args.bidirectional = s.pick({0, 1});
  args.threads = s.or_fault(0, {-1, 1, 5000});
  const bool cached = s.sometimes();
  const int64_t capacity = s.or_fault(length, {length - 1, int64_t{-1}, INT64_MAX});
  const auto cache_type = s.or_fault<attnc_dtype>(ATTNC_F32, {ATTNC_BOOL, 0, 99});
  if (!cached && s.sometimes())
    args.mask = s.input(ATTNC_F32, {args.starts ? batch : 1, heads, length, length});
  s.vary_size(args);
  const Options options = s.options();

  if (!s.answers([&] {
        attnc_pruned* pruned = nullptr;
        attnc_layer* layer = nullptr;
        attnc_status status = removed ? attnc_prune(&config, removed, 1, &pruned) : ATTNC_OK;
        if (status == ATTNC_OK)
          status =
              attnc_layer_create(pruned ? attnc_pruned_config(pruned) : &config, &options, &layer);
        if (status == ATTNC_OK && cached)
          status = attnc_cache_create(layer, batch, capacity, cache_type, &args.cache);
        if (status == ATTNC_OK) status = attnc_layer_run(layer, &args, nullptr, 0);
        attnc_cache_destroy(args.cache);
        attnc_layer_destroy(layer);
        attnc_pruned_destroy(pruned);
        return status;
      })) {
    return false;
  }
  std::vector<float> gates(config.heads, 1.0f);
  if (config.gates) std::copy_n(config.gates, config.heads, gates.begin());
  if (removed) gates.at(*removed) = 0;
  config.gates = gates.data();
  // In so small a layer the heads are far from unit-normal, and a narrow arithmetic's bound does
  // not apply. Only gross faults show here, and layer_test.cpp has the bound.
  const bool narrow = tolerance(ATTNC_F32, options) > tolerance(ATTNC_F32);
  Scene::require_close(reference::compare_layer(config, args), narrow ? 0.1 : tolerance(ATTNC_F32),
                       "the layer");
  return true;
}

}  // namespace attnc::test
