// The layer and its cache.
#include "tools/reference/layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "runtime/base/range.h"
#include "tests/support/allocations.h"
#include "tests/support/layers.h"

namespace attnc::test {
namespace {

using testing::HasSubstr;

ATTNC_ON(Layers, ATTNC_CPUS, ATTNC_NARROW, "cuda");
ATTNC_ON(CpuLayers, ATTNC_CPUS, ATTNC_NARROW);

LayerConfig random_config(Memory& m) {
  const int64_t kv_heads = m.pick(1, 2);
  const int64_t heads = kv_heads * m.pick(1, 3);
  const int64_t head_dim = m.pick({4, 10, 32, 64});
  const attnc_dtype type = m.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16});
  LayerConfig config = make_config(m, m.pick({heads * head_dim, m.pick(1, 100), int64_t{530}}),
                                   heads, kv_heads, head_dim, type);
  if (m.chance(0.5)) config.qkv_bias = matrix(m, type, 1, config.qkv_weight.rows);
  if (m.chance(0.5)) config.proj_bias = matrix(m, ATTNC_F32, 1, config.proj_weight.rows);
  config.rotary = m.pick({ATTNC_ROTARY_NONE, ATTNC_ROTARY_HALVES, ATTNC_ROTARY_INTERLEAVED});
  if (config.rotary != ATTNC_ROTARY_NONE && m.chance(0.5)) {
    config.rotary_dim = 2 * m.pick(1, head_dim / 2);
    config.rotary_base = 500;
  }
  return config;
}

TEST_P(Layers, RandomLayersMatchTheReference) {
  for (uint32_t seed = 0; seed < seeds(40); ++seed) {
    memory = Memory(seed);
    LayerConfig config = random_config(memory);
    if (seed % 5 == 1) {
      config.bidirectional = config.has_window = 1;
      config.window_left = config.window_right = 3;
      config.softcap = 2;
    }
    LayerArgs args = make_call(memory, config, memory.pick(1, 2), seed % 8 == 0 ? 110 : seed % 14,
                               memory.pick({ATTNC_F32, ATTNC_F32, ATTNC_F16, ATTNC_BF16}));
    args.bidirectional = memory.chance(0.3) ? 1 : 0;
    if (memory.chance(0.3)) {
      args.length *= args.batch;
      args.batch = 3;
      args.starts =
          memory.copy<int32_t>({0, runtime::i32(args.length / 3), runtime::i32(args.length / 3),
                                runtime::i32(args.length)});
    }
    const Layer layer(config, options);
    const size_t size = layer.workspace(args).size();
    check(attnc_layer_run(layer.get(), &args, memory.bytes(size), size));
    wait_for_gpu();
    ASSERT_LE(reference::compare_layer(config, args).relative(), bound(args.dtype))
        << "seed " << seed;
  }
}

TEST_P(Layers, SteppingEqualsTheFullCausalResultAndDoesNotAllocate) {
  const std::map<attnc_dtype, double> tolerances = {
      {ATTNC_F32, 1e-5}, {ATTNC_F16, 1e-3}, {ATTNC_BF16, 8e-3}, {ATTNC_I8, 2e-2}};
  for (uint32_t seed = 0; seed < seeds(on_gpu() ? 8 : 16); ++seed) {
    memory = Memory(seed);
    const LayerConfig config = random_config(memory);
    const Layer layer(config, options);
    const attnc_dtype stored = ATTNC_F32 + runtime::i32(seed % 4);
    const LayerArgs full = make_call(memory, config, 1, 40);
    Cache cache(layer, 1, 64, stored);

    // Every row of the cache is first filled with NaN, and then forgotten.
    LayerArgs step = make_call(memory, config, 1, 64);
    step.x = step.y;
    step.cache = cache.get();
    const size_t size = layer.workspace_size(step);
    void* const workspace = memory.bytes(size);
    layer.run(step, workspace, size);
    cache.truncate(0, 0);

    const int64_t before = allocations().count;
    for (int64_t done = 0; done < 40; done += step.length) {
      step.length = done == 0 ? 25 : 1;
      step.x = full.x + (done * config.qkv_weight.columns);
      step.y = full.y + (done * config.qkv_weight.columns);
      layer.run(step, workspace, size);
    }
    EXPECT_TRUE(on_gpu() || allocations().count == before);  // A driver may allocate.
    EXPECT_EQ(cache.length(0), 40);
    EXPECT_LE(reference::compare_layer(config, full).relative(),
              std::max(tolerances.at(stored), bound(ATTNC_F32)))
        << "seed " << seed;
  }
}

TEST_P(CpuLayers, TheBitsDependOnNeitherThreadsNorBatch) {
  const LayerConfig config = make_config(memory, 600, 4, 2, 64);
  const Layer layer(config, options);
  LayerArgs args = make_call(memory, config, 3, 41);
  layer.run(args);
  const std::vector<float> expected(args.y, args.y + (int64_t{41} * 600));
  args.batch = 1;
  for (const int threads : {1, 2, 3, 7}) {
    args.threads = threads;
    std::fill_n(args.y, expected.size(), NAN);
    layer.run(args);
    EXPECT_EQ(std::vector(args.y, args.y + expected.size()), expected);
  }
}

TEST_P(CpuLayers, EveryTileOfTheProjectionRoundsAlike) {
  const LayerConfig config = make_config(memory, 203, 3, 3, 32);
  const Layer layer(config, options);
  LayerArgs args = make_call(memory, config, 12, 1);
  layer.run(args);
  const std::vector<float> together(args.y, args.y + (int64_t{12} * 203));
  for (args.batch = 1; args.batch < 12; ++args.batch) {
    std::fill_n(args.y, together.size(), NAN);
    layer.run(args);
    EXPECT_TRUE(std::equal(args.y, args.y + (args.batch * 203), together.begin())) << args.batch;
  }
}

// In these tests each sequence has one token, so a layer is the product of two projections.

TEST_P(CpuLayers, ProjectionsOfAnyDepthHaveTheErrorOfTheirArithmetic) {
  for (const int64_t d_model : {63, 64, 65, 1024, 1025, 2130}) {
    const attnc_dtype type = ATTNC_F32 + runtime::i32(d_model % 3);
    const LayerConfig config = make_config(memory, d_model, 1, 1, 36, type);
    const LayerArgs args = make_call(memory, config, 19, 1);
    const Layer layer(config, options);
    layer.run(args);
    const double error = reference::compare_layer(config, args).relative();
    EXPECT_LE(error, bound(ATTNC_F32)) << d_model;
    if (!is_narrow()) continue;
    EXPECT_GT(error, reference::tolerance(ATTNC_F32, "f32")) << d_model;
    EXPECT_THAT(layer.describe(), testing::EndsWith(" in " + std::string(name_of(arithmetic))));
  }
}

TEST_P(CpuLayers, ProjectionsOfEqualTermsDoNotOverflow) {
  constexpr int64_t kModel = 4096;
  LayerConfig config = make_config(memory, kModel, 1, 1, 4);
  const float* const weights = memory.copy(std::vector(12 * kModel, 0.75f / kModel));
  config.qkv_weight = attnc_dense(weights, ATTNC_F32, 12, kModel);
  LayerArgs args = make_call(memory, config, 1, 1);
  for (const float each : {3.0f, -3.0f}) {
    args.x = memory.copy(std::vector(kModel, each));
    Layer(config, options).run(args);
    EXPECT_LE(reference::compare_layer(config, args).relative(), bound(ATTNC_F32)) << each;
  }
}

TEST_P(CpuLayers, ATokenIsProjectedAlikeWhateverIsBesideIt) {
  constexpr int64_t kModel = 1100;
  constexpr int64_t kTokens = 101;
  const LayerConfig config = make_config(memory, kModel, 1, 1, 32);
  const Layer layer(config, options);
  LayerArgs all = make_call(memory, config, kTokens, 1);
  std::vector<float> x(all.x, all.x + (kTokens * kModel));
  const std::vector<float> factors = {1e-15f, 1e15f, 1};
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] *= factors[i / kModel % 3];
  std::fill_n(x.begin(), kModel, 0.0f);
  x[kModel + 7] = NAN;
  x[(3 * kModel) - 1] = INFINITY;
  all.x = memory.copy(x);
  all.threads = 3;
  layer.run(all);
  EXPECT_THAT(std::vector(all.y, all.y + kModel), testing::Each(0));
  EXPECT_TRUE(
      std::none_of(all.y + kModel, all.y + (3 * kModel), [](float y) { return std::isfinite(y); }));

  LayerArgs one = make_call(memory, config, 1, 1);
  one.threads = 1;
  for (const int64_t token : {3, 4, 5, 16, 53, 54, 100}) {
    one.x = all.x + (token * kModel);
    layer.run(one);
    EXPECT_TRUE(std::equal(one.y, one.y + kModel, all.y + (token * kModel))) << token;
    EXPECT_LE(reference::compare_layer(config, one).relative(), bound(ATTNC_F32)) << token;
  }
}

TEST_P(CpuLayers, WeightsAreReadBackUnrounded) {
  for (const attnc_dtype type : {ATTNC_F32, ATTNC_F16, ATTNC_BF16}) {
    LayerConfig config = make_config(memory, 70, 1, 1, 10, type);
    config.qkv_weight = attnc_dense(config.qkv_weight.data, type, 30, 70);
    UnpackedWeights weights;
    weights.qkv_weight = memory.poisoned(type, {1, 1, 30, 70});
    Layer(config, options).read_weights(weights);
    const size_t bytes = size_t{30} * 70 * (type == ATTNC_F32 ? 4 : 2);
    EXPECT_EQ(std::memcmp(weights.qkv_weight.data, config.qkv_weight.data, bytes), 0) << type;
  }
}

TEST(LayerValidation, AFullCacheChangesNothing) {
  Memory memory;
  const LayerConfig config = make_config(memory, 16, 2, 2, 8);
  const Layer layer(config);
  Cache cache(layer, 2, 4);
  LayerArgs args = make_call(memory, config, 1, 4);
  args.batch = 2;
  args.starts = memory.copy<int32_t>({0, 1, 4});
  args.cache = cache.get();
  layer.run(args);
  std::fill_n(args.y, 64, 7.0f);
  EXPECT_THAT(error_of(attnc_layer_run(layer.get(), &args, nullptr, 0)),
              HasSubstr("the cache is full: sequence 1 has 3 of 4"));
  EXPECT_THAT(std::vector(args.y, args.y + 64), testing::Each(7));
  EXPECT_EQ(cache.length(0), 1);
  EXPECT_THAT(error_of(attnc_cache_truncate(cache.get(), 0, 2)), HasSubstr("cannot be cut to 2"));
  EXPECT_THAT(error_of(attnc_cache_truncate(cache.get(), 2, 0)), HasSubstr("the cache has 2"));
  EXPECT_THAT(
      error_of(attnc_layer_run(Layer(make_config(memory, 16, 2, 1, 8)).get(), &args, nullptr, 0)),
      HasSubstr("other heads"));
  args.x = nullptr;
  EXPECT_THAT(error_of(attnc_layer_run(layer.get(), &args, nullptr, 0)),
              HasSubstr("x.data is null"));
}

TEST(LayerValidation, BadConfigurations) {
  Memory memory;
  const auto error_with = [&](auto plant) {
    LayerConfig config = make_config(memory, 16, 2, 2, 8);
    plant(config);
    attnc_layer* layer = nullptr;
    return error_of(attnc_layer_create(&config, nullptr, &layer));
  };
  EXPECT_EQ(error_with([](auto& c) { c.heads = c.kv_heads = 3, c.head_dim = 0; }),
            "d_model is 16, which is not divisible by the 3 heads");
  EXPECT_EQ(error_with([](auto& c) { c.qkv_weight.rows = 47; }),
            "qkv_weight has shape [47, 16], but it must be [48, 16]");
  EXPECT_EQ(error_with([](auto& c) { c.proj_weight.data = nullptr; }), "proj_weight.data is null");
  EXPECT_THAT(error_with([](auto& c) { c.proj_bias = c.proj_weight; }),
              HasSubstr("proj_bias has shape"));
  EXPECT_THAT(error_with([](auto& c) { c.heads = 0; }), HasSubstr("heads is 0"));
  EXPECT_THAT(error_with([](auto& c) { c.rotary = ATTNC_ROTARY_HALVES, c.rotary_dim = 3; }),
              HasSubstr("must be even"));
  EXPECT_THAT(error_with([](auto& c) { c.rotary_base = 100; }), HasSubstr("ATTNC_ROTARY_NONE"));
}

}  // namespace
}  // namespace attnc::test
