// What only a layer on a GPU has: products on tensor cores, and a cache that a graph can step.
#include "tools/reference/layer.h"

#include "runtime/cuda/driver.h"
#include "tests/support/layers.h"

namespace attnc::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;

ATTNC_ON(GpuLayers, "cuda_f16", "cuda_bf16", "cuda_90a_f16");

/// Its weights are stored row by row, as tensor cores need.
LayerConfig dense_config(Memory& m, attnc_dtype type, int64_t d_model, int64_t heads,
                         int64_t kv_heads) {
  LayerConfig config = make_config(m, d_model, heads, kv_heads, 64, type);
  for (attnc_matrix* each : {&config.qkv_weight, &config.proj_weight})
    *each = attnc_dense(each->data, type, each->rows, each->columns);
  return config;
}

/// The arguments for some of the tokens of one sequence.
LayerArgs some_tokens(LayerArgs args, int64_t d_model, int64_t first, int64_t count) {
  const int64_t floats = first * d_model / 2;
  args.x += floats;
  args.y += floats;
  args.length = count;
  return args;
}

TEST_P(GpuLayers, SixteenBitLayersMatchTheReference) {
  for (uint32_t seed = 0; seed < 8; ++seed) {
    memory = Memory(seed);
    LayerConfig config = dense_config(memory, type, 192, 4, 2);
    config.qkv_bias = matrix(memory, type, 1, config.qkv_weight.rows);
    config.proj_bias = matrix(memory, ATTNC_F32, 1, 192);
    if (seed % 4 >= 2) config.gates = memory.copy<float>({1, 0.5, 0, 2});
    if (seed >= 4) {
      config.rotary = ATTNC_ROTARY_HALVES;
      config.q_norm = memory.copy(std::vector(64, 0.9f));
    }
    LayerArgs args = make_call(memory, config, 1, seed % 2 == 0 ? 3 : 130, type);
    args.mask = memory.normal(ATTNC_F32, {1, 4, 1, args.length});
    const Layer layer(config, options);
    ASSERT_THAT(layer.describe(), HasSubstr("projections on tensor cores"));
    layer.run(args);
    wait_for_gpu();
    EXPECT_LE(reference::compare_layer(config, args).relative(), bound(type)) << "seed " << seed;
  }
}

TEST_P(GpuLayers, APrunedLayerIsTheGatedOne) {
  LayerConfig config = dense_config(memory, type, 64, 4, 2);
  config.alibi_slopes = memory.copy<float>({0.1, 0.2, 0.3, 0.4});
  config.gates = memory.copy<float>({1, 1, 0, 1});
  const Pruned pruned(config, {2});
  LayerConfig smaller = pruned.config();
  for (attnc_matrix* each : {&smaller.qkv_weight, &smaller.proj_weight}) {
    const auto* const first = static_cast<const uint16_t*>(each->data);
    each->data = memory.copy(std::vector(first, first + (each->rows * each->columns)));
  }
  const LayerArgs args = make_call(memory, config, 2, 9, type);
  const Layer layer(smaller, options);
  layer.run(args);
  wait_for_gpu();
  EXPECT_LE(reference::compare_layer(config, args).relative(), bound(type));
}

TEST_P(GpuLayers, AGraphReplaysTheStepsOfARing) {
  using runtime::cuda::Entry;
  using runtime::cuda::Handle;
  LayerConfig config = dense_config(memory, type, 64, 2, 1);
  config.rotary = ATTNC_ROTARY_INTERLEAVED;
  config.has_window = 1;
  config.window_left = 5;
  const Layer layer(config, options);
  Cache cache(layer, 1, 7, type);
  LayerArgs whole = make_call(memory, config, 1, 20, type);
  LayerArgs prompt = some_tokens(whole, 64, 0, 6);
  LayerArgs step = make_call(memory, config, 1, 1, type);
  prompt.cache = step.cache = cache.get();
  layer.run(prompt);
  wait_for_gpu();

  Handle graph = nullptr;
  Handle executable = nullptr;
  Entry<Handle*, unsigned>("cuStreamCreate")(&step.stream, 1);
  Entry<Handle, int>("cuStreamBeginCapture_v2")(step.stream, 0);
  layer.run(step);
  Entry<Handle, Handle*>("cuStreamEndCapture")(step.stream, &graph);
  Entry<Handle*, Handle, unsigned long long>("cuGraphInstantiateWithFlags")(&executable, graph, 0);
  for (int64_t done = 6; done < 20; ++done) {
    const LayerArgs token = some_tokens(whole, 64, done, 1);
    std::copy_n(token.x, 32, const_cast<float*>(step.x));
    Entry<Handle, Handle>("cuGraphLaunch")(executable, step.stream);
    Entry<Handle>("cuStreamSynchronize")(step.stream);
    std::copy_n(step.y, 32, token.y);
  }
  EXPECT_LE(reference::compare_layer(config, whole).relative(), bound(type));
  EXPECT_EQ(cache.length(0), 20);
  EXPECT_THAT(error_of(attnc_cache_truncate(cache.get(), 0, 16)), HasSubstr("the least is 17"));
  step.mask = memory.normal(ATTNC_F32, {1, 1, 1, 7});
  layer.run(step);
  EXPECT_EQ(cache.length(0), 20);
  EXPECT_THAT(values_of(attnc_bhsd(step.y, type, 1, 1, 1, 64)), Each(IsNan()));
  Entry<Handle>("cuGraphExecDestroy")(executable);
  Entry<Handle>("cuGraphDestroy")(graph);
  Entry<Handle>("cuStreamDestroy_v2")(step.stream);
}

TEST_P(GpuLayers, ASequenceThatDoesNotFitIsNaNAndKeepsItsTokens) {
  const LayerConfig config = dense_config(memory, type, 64, 1, 1);
  const Layer layer(config, options);
  Cache cache(layer, 2, 4, type);
  LayerArgs args = make_call(memory, config, 1, 4, type);
  args.batch = 2;
  args.cache = cache.get();
  const attnc_tensor y = attnc_bhsd(args.y, type, 1, 1, 4, 64);
  const auto run_with = [&](const std::vector<int32_t>& starts) {
    args.starts = memory.copy(starts);
    layer.run(args);
    return std::pair(cache.length(0), cache.length(1));
  };
  EXPECT_EQ(run_with({0, 1, 4}), std::pair(int64_t{1}, int64_t{3}));
  EXPECT_EQ(run_with({0, 1, 4}), std::pair(int64_t{2}, int64_t{3}));
  EXPECT_THAT(values_of(slice(y, 2, 0, 1)), Each(testing::Not(IsNan())));
  EXPECT_THAT(values_of(slice(y, 2, 1, 3)), Each(IsNan()));
  EXPECT_EQ(run_with({0, 1, 2}), std::pair(int64_t{2}, int64_t{3}));
  EXPECT_THAT(values_of(y), Each(IsNan()));

  args.starts = nullptr;
  args.length = 5;
  EXPECT_THAT(error_of(attnc_layer_run(layer.get(), &args, nullptr, 0)), HasSubstr("too small"));
}

}  // namespace
}  // namespace attnc::test
