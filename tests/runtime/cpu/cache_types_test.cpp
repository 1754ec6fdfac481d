// Keys and values of different types, and quantised caches of keys that share a large part.
#include "tests/support/layers.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

ATTNC_ON(CacheTypes, ATTNC_CPUS, ATTNC_NARROW);
ATTNC_ON(Centres, ATTNC_CPUS, ATTNC_SCHEDULES);

TEST_P(CacheTypes, KeysAndValuesMayDiffer) {
  const auto types = {ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8, ATTNC_Q8_0, ATTNC_Q4_0};
  for (const attnc_dtype of_keys : types) {
    for (const attnc_dtype of_values : types) {
      Sizes sizes = {.heads = memory.pick({2, 4}),
                     .kv_heads = 2,
                     .q = memory.pick({1, 2, 20}),
                     .kv = memory.pick(100, 300),
                     .cache = of_keys,
                     .layout = memory.pick({Layout::bhsd, Layout::bshd})};
      AttentionArgs args = make_args(memory, sizes);
      sizes.cache = of_values;
      const AttentionArgs other = make_args(memory, sizes);
      args.v = other.v;
      args.v_scales = other.v_scales;
      ASSERT_TRUE(matches_reference(args)) << of_keys << " and " << of_values;
    }
  }
}

TEST_P(CacheTypes, OfFloatsMayDifferInTheBackwardPass) {
  AttentionArgs args = make_args(memory, {.heads = 2, .q = 20, .kv = 50, .cache = ATTNC_BF16});
  args.v = memory.normal(ATTNC_F16, {1, 2, 50, 64});
  EXPECT_TRUE(matches_reference(args, make_gradients(memory, args)));
  args.v = memory.normal(ATTNC_Q8_0, {1, 2, 50, 64});
  GradientArgs gradients;
  gradients.d_out = args.q;
  EXPECT_THAT(error_of(attnc_attention_backward(&args, &gradients, &options), ATTNC_UNSUPPORTED),
              testing::HasSubstr("quantised cache has no gradient"));
}

/// A few huge components, which differ from head to head.
double shared_part(int64_t head, int64_t component) { return component % 16 == head ? 150 : 0; }

/// Without centres, the step of these keys would be above their deviation.
constexpr double kErrorOfCentredKeys = 0.03;

TEST_P(Centres, KeepAPagedCacheAccurate) {
  for (uint32_t seed = 0; seed < 12; ++seed) {
    memory = Memory(seed);
    AttentionArgs args =
        make_args(memory, {.heads = 4, .kv_heads = 2, .q = seed % 3 == 0 ? 1 : 40, .kv = 150});
    fill(args.k, [&](auto b, auto h, auto j, auto d) {
      return reference::at(args.k, b, h, j, d) + shared_part(h, d);
    });
    // Each of these three can tell if the scores lack the centre's part.
    if (seed % 4 != 1) args.lse = {};
    if (seed % 4 == 2) args.softcap = 60;
    if (seed % 4 == 3) args.sinks = memory.copy<float>({-20, 0, 10, 30});
    PagedCacheConfig config;
    config.pages = 12;
    config.page_size = 16;
    config.kv_heads = 2;
    config.head_dim = 64;
    config.dtype = seed % 2 == 0 ? ATTNC_Q8_0 : ATTNC_I8;
    PagedCache cache(config, options);
    const auto append = [&](PagedCache::Sequence to, int64_t first, int64_t count) {
      cache.append(to, slice(args.k, 2, first, count), slice(args.v, 2, first, count));
    };
    const PagedCache::Sequence parent = cache.create();
    const int64_t prompt = seed < 6 ? 1 : 30;
    append(parent, 0, prompt);
    const PagedCache::Sequence fork = cache.fork(parent);
    append(fork, prompt, 150 - prompt);
    AttentionArgs call = args;
    call.k = call.v = {};
    cache.attention({fork}, call, options);
    const auto [output, lse] = reference::compare(args);
    EXPECT_LE(output.relative(), kErrorOfCentredKeys) << "seed " << seed;
    EXPECT_LE(lse.relative(), 1e-3) << "seed " << seed;
  }
}

TEST_P(Centres, FollowALayersCacheThroughItsCopies) {
  LayerConfig config = make_config(memory, 48, 4, 2, 32);
  const attnc_tensor bias = memory.poisoned(ATTNC_F32, {1, 1, 1, 256});
  fill(bias, [](auto, auto, auto, int64_t row) {
    return row / 64 == 2 ? shared_part(row / 32 % 2, row % 32) : 0;
  });
  config.qkv_bias = attnc_dense(bias.data, ATTNC_F32, 1, 256);
  config.softcap = 100;
  const Layer layer(config, options);
  LayerArgs prompt = make_call(memory, config, 2, 30);
  LayerArgs step = make_call(memory, config, 2, 1);
  const auto go_on = [&](Cache& cache) {
    step.cache = cache.get();
    layer.run(step);
    return std::vector(step.y, step.y + 96);
  };
  Cache exact(layer, 2, 40);
  Cache small(layer, 2, 40, ATTNC_Q8_0);
  for (Cache* cache : {&exact, &small}) {
    prompt.cache = cache->get();
    layer.run(prompt);
    cache->reorder({1, 0});
  }
  std::vector<std::byte> bytes(small.saved_size());
  small.save(bytes.data(), bytes.size());
  Cache loaded(bytes.data(), bytes.size(), options);
  Cache selected(small, {0, 1}, 50);
  const auto keys_of = [&](const Cache& cache) {
    const attnc_tensor k = memory.poisoned(ATTNC_F32, {2, 2, 30, 32});
    cache.read(k, memory.poisoned(ATTNC_F32, {2, 2, 30, 32}));
    return values_of(k);
  };
  EXPECT_THAT(keys_of(small), testing::Pointwise(testing::DoubleNear(0.05), keys_of(exact)));

  const std::vector<float> expected = go_on(exact);
  const std::vector<float> actual = go_on(small);
  reference::Distance distance;
  for (size_t n = 0; n < actual.size(); ++n) distance.add(actual[n], expected[n]);
  EXPECT_LE(distance.relative(), kErrorOfCentredKeys);
  EXPECT_EQ(go_on(loaded), actual);
  EXPECT_EQ(go_on(selected), actual);

  attnc_cache* damaged = nullptr;
  EXPECT_THAT(error_of(attnc_cache_load(bytes.data(), 200, &options, &damaged)),
              testing::HasSubstr("cut short"));
}

}  // namespace
}  // namespace attnc::test
