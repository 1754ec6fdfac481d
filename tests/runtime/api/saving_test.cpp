// Reading a layer's weights back, and saving and loading its cache.
#include <cmath>
#include <cstring>

#include "runtime/base/range.h"
#include "tests/support/layers.h"

namespace attnc::test {
namespace {

using testing::HasSubstr;

ATTNC_ON(Saving, ATTNC_CPUS);

std::vector<float> output_of(const Layer& layer, const LayerArgs& args, int64_t d_model) {
  const int64_t size = (args.starts ? 1 : args.batch) * args.length * d_model;
  std::fill_n(args.y, size, NAN);
  layer.run(args);
  return {args.y, args.y + size};
}

TEST_P(Saving, UnpackedWeightsMakeTheSameLayer) {
  for (uint32_t seed = 0; seed < seeds(12); ++seed) {
    memory = Memory(seed);
    const attnc_dtype type = ATTNC_F32 + runtime::i32(seed % 3);
    const int64_t d_model = memory.pick(1, 70);
    LayerConfig whole = make_config(memory, d_model, 6, 3, memory.pick({4, 10, 32}), type);
    whole.qkv_bias = matrix(memory, type, 1, whole.qkv_weight.rows);
    if (seed % 2 == 0) whole.proj_bias = matrix(memory, type, 1, d_model);
    whole.rotary = memory.pick({ATTNC_ROTARY_NONE, ATTNC_ROTARY_HALVES, ATTNC_ROTARY_INTERLEAVED});
    std::vector<float> gates(6);
    for (float& gate : gates) gate = memory.pick({0.0f, 1.0f, -0.5f});
    whole.gates = gates.data();
    const Pruned pruned(whole, {runtime::i32(seed % 6)});
    LayerConfig config = pruned.config();
    const Layer layer(config, options);

    const auto replace = [&](attnc_matrix& m, attnc_dtype as, int64_t rows, int64_t columns) {
      const attnc_tensor t = memory.poisoned(as, {1, 1, rows, columns});
      m = attnc_dense(t.data, as, rows, columns);
      return t;
    };
    const int64_t rows = config.qkv_weight.rows;
    UnpackedWeights weights;
    weights.qkv_weight = replace(config.qkv_weight, type, rows, d_model);
    weights.proj_weight = replace(config.proj_weight, type, d_model, config.proj_weight.columns);
    weights.qkv_bias = replace(config.qkv_bias, ATTNC_F32, 1, rows);
    weights.proj_bias = replace(config.proj_bias, ATTNC_F32, 1, d_model);
    layer.read_weights(weights);

    const LayerArgs args = make_call(memory, config, 2, 7);
    const std::vector<float> expected = output_of(layer, args, d_model);
    ASSERT_EQ(output_of(Layer(config, options), args, d_model), expected) << "seed " << seed;
    // The weights of closed heads were written too, so opening them lets no poison in.
    config.gates = nullptr;
    for (const float y : output_of(Layer(config, options), args, d_model))
      ASSERT_TRUE(std::isfinite(y)) << "seed " << seed;
  }
}

TEST_P(Saving, ALoadedCacheGoesOnAsTheSavedOneDoes) {
  for (const attnc_dtype type : {ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8}) {
    LayerConfig config = make_config(memory, 24, 4, 2, 10);
    config.rotary = ATTNC_ROTARY_HALVES;
    const Layer layer(config, options);
    Cache cache(layer, 3, 1000, type);
    LayerArgs prompts = make_call(memory, config, 1, 12);
    prompts.batch = 3;
    prompts.starts = memory.copy<int32_t>({0, 3, 3, 12});
    prompts.cache = cache.get();
    layer.run(prompts);

    const size_t size = cache.saved_size();
    EXPECT_LT(size, 2100);
    std::vector<std::byte> bytes(size + 1);
    cache.save(&bytes[1], size);
    Cache loaded(&bytes[1], size, options);

    LayerArgs step = make_call(memory, config, 3, 2);
    step.cache = cache.get();
    const std::vector<float> expected = output_of(layer, step, 24);
    EXPECT_EQ(loaded.length(2), 9);
    step.cache = loaded.get();
    EXPECT_EQ(output_of(layer, step, 24), expected);
  }
}

TEST(SavingValidation, OutputsOfTheWrongKind) {
  Memory memory;
  const Layer layer(make_config(memory, 16, 2, 2, 8));
  UnpackedWeights weights;
  weights.proj_weight = memory.poisoned(ATTNC_F16, {1, 1, 16, 16});
  EXPECT_EQ(error_of(attnc_layer_read_weights(layer.get(), &weights)),
            "proj_weight is f16, but it must be f32");
  weights.proj_weight = memory.poisoned(ATTNC_F32, {1, 1, 16, 15});
  EXPECT_THAT(error_of(attnc_layer_read_weights(layer.get(), &weights)),
              HasSubstr("proj_weight has shape"));

  Cache cache(layer, 1, 4);
  std::vector<std::byte> bytes(cache.saved_size() - 1);
  EXPECT_THAT(error_of(attnc_cache_save(cache.get(), bytes.data(), bytes.size())),
              HasSubstr("the cache needs"));
}

TEST(SavingValidation, DamagedCaches) {
  Memory memory;
  const LayerConfig config = make_config(memory, 16, 2, 2, 8);
  const Layer layer(config);
  Cache cache(layer, 1, 4);
  LayerArgs args = make_call(memory, config, 1, 2);
  args.cache = cache.get();
  layer.run(args);
  std::vector<std::byte> good(cache.saved_size());
  cache.save(good.data(), good.size());

  const auto error_with = [](const std::vector<std::byte>& bytes, size_t size,
                             attnc_status status = ATTNC_INVALID_ARGUMENT) {
    attnc_cache* loaded = nullptr;
    return error_of(attnc_cache_load(bytes.data(), size, nullptr, &loaded), status);
  };
  for (size_t size = 0; size < good.size(); ++size)
    ASSERT_THAT(error_with(good, size), HasSubstr("cut short")) << size;
  const auto error_with_word = [&](size_t offset, int32_t word,
                                   attnc_status status = ATTNC_INVALID_ARGUMENT) {
    std::vector<std::byte> bytes = good;
    std::memcpy(&bytes[offset], &word, sizeof(word));
    return error_with(bytes, bytes.size(), status);
  };
  EXPECT_THAT(error_with_word(0, 0), HasSubstr("not a saved cache"));
  EXPECT_THAT(error_with_word(8, 5, ATTNC_UNSUPPORTED), HasSubstr("has format 5"));
  EXPECT_THAT(error_with_word(12, ATTNC_BOOL), HasSubstr("the cache is bool"));
  EXPECT_THAT(error_with_word(16, -1), HasSubstr("batch is"));
  EXPECT_THAT(error_with_word(56, 5), HasSubstr("a length of 5"));
  EXPECT_THAT(error_with_word(56, 1), HasSubstr("128 bytes follow"));
}

}  // namespace
}  // namespace attnc::test
