// Kernels against the reference, over sizes and options.
#include <cmath>
#include <set>

#include "runtime/cpu/dispatch.h"
#include "tests/support/tester.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

ATTNC_ON(Attention, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW, ATTNC_GPUS);
ATTNC_ON(CpuAttention, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW);
ATTNC_ON(GpuAttention, ATTNC_GPUS);

std::set<int64_t> around(std::initializer_list<int64_t> edges) {
  std::set<int64_t> lengths;
  for (const int64_t edge : edges) lengths.insert({edge - 1, edge, edge + 1});
  return lengths;
}

/// Random scales give an int8 cache heavy tails, for which i8's bound is not promised. Their signs
/// still tell the keys apart.
void make_cache_unit_normal(const AttentionArgs& args) {
  for (const attnc_tensor& scales : {args.k_scales, args.v_scales}) {
    fill(scales, [&](int64_t b, int64_t h, int64_t j, int64_t x) {
      return std::copysign(kCacheQuantum, reference::at(scales, b, h, j, x));
    });
  }
}

TEST_P(CpuAttention, EveryShortLengthCoversEveryRegisterTile) {
  for (const int64_t dim : {32, 64, 80, 96, 128, 256, 72}) {
    for (int64_t n = 1; n <= 34; ++n) {
      ASSERT_TRUE(matches_reference(make_args(memory, {.q = n, .kv = (4 * n) - 3, .dim = dim})));
    }
  }
}

TEST_P(CpuAttention, LengthsAroundEveryBlockEdge) {
  const runtime::Backend backend(&options);
  for (const int64_t dim : {32, 64, 80, 96, 128, 256, 20}) {
    const abi::Blocking b =
        runtime::Selection(backend, {ATTNC_F32, ATTNC_F32, dim, dim}).prefill->blocking;
    for (const int64_t n : around({backend.kernels->lanes, b.edge_rows, b.tile_rows, b.key_block,
                                   2 * int64_t{b.key_block}})) {
      AttentionArgs args = make_args(memory, {.q = n, .dim = dim});
      args.causal = 1;
      ASSERT_TRUE(matches_reference(args));
      ASSERT_TRUE(matches_reference(make_args(memory, {.q = 19, .kv = n, .dim = dim})));
    }
    options.threads = 1;
    for (const int64_t n : around({b.item_rows})) {
      ASSERT_TRUE(matches_reference(make_args(memory, {.q = n, .kv = 9, .dim = dim})));
    }
  }
}

TEST_P(CpuAttention, LengthsAroundTheEndOfTheShortSchedule) {
  const runtime::Selection selection(runtime::Backend(&options), {ATTNC_F32, ATTNC_F32, 64, 64});
  const abi::Blocking& end = selection.prefill->blocking;
  if (end.short_keys == 0 || end.short_keys == INT32_MAX) GTEST_SKIP() << "a schedule is forced";
  const auto is_short = [&](int64_t rows, int64_t keys) {
    EXPECT_TRUE(matches_reference(make_args(memory, {.heads = 3, .q = rows, .kv = keys})));
    return selection.schedule_of(selection.for_shape(rows, keys)) == runtime::Schedule::kShort;
  };
  for (const int64_t keys : around({end.short_keys}))
    EXPECT_EQ(is_short(end.short_rows + 200, keys), keys <= end.short_keys);
  for (const int64_t rows : around({end.short_rows}))
    EXPECT_EQ(is_short(rows, end.short_keys + 200), rows <= end.short_rows);
}

// A mask that the heads share is trimmed once for a run, and any other for each head.
TEST_P(CpuAttention, RunsOfShortHeadsKeepEachHeadsOptions) {
  for (uint32_t seed = 0; seed < seeds(24); ++seed) {
    memory = Memory(seed);
    const Sizes s = {.batch = 9,
                     .heads = memory.pick({13, 26}),
                     .kv_heads = 13,
                     .q = memory.pick(1, 20),
                     .kv = memory.pick(1, 40),
                     .dim = memory.pick({24, 32}),
                     .layout = memory.pick({Layout::bhsd, Layout::bshd})};
    AttentionArgs args = make_args(memory, s);
    args.mask = memory.normal(ATTNC_F32, {s.batch, seed % 2 == 0 ? 1 : s.heads, s.q, s.kv});
    args.sinks = static_cast<float*>(memory.normal(ATTNC_F32, {1, 1, 1, s.heads}).data);
    args.causal = memory.chance(0.5) ? 1 : 0;
    options.threads = memory.pick({1, 3});
    ASSERT_TRUE(matches_reference(args)) << "seed " << seed;
  }
}

TEST_P(CpuAttention, EveryDimensionAndCacheTypeInDecodeAndPrefill) {
  for (const int64_t dim : {32, 64, 80, 96, 128, 256}) {
    for (const attnc_dtype cache : {ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8}) {
      const runtime::Selection selection(runtime::Backend(&options), {ATTNC_F32, cache, dim, dim});
      for (const int64_t kv : around({selection.decode->blocking.key_block})) {
        for (const int64_t heads : {1, 2, 7, 16, 17, 40}) {
          const AttentionArgs args = make_args(
              memory, {.heads = heads, .kv_heads = 1, .kv = kv, .dim = dim, .cache = cache});
          if (cache == ATTNC_I8 && arithmetic == abi::Arithmetic::i8) make_cache_unit_normal(args);
          ASSERT_TRUE(matches_reference(args));
        }
      }
    }
  }
}

TEST_P(CpuAttention, TheGeneralKernelTakesEveryDimension) {
  for (int64_t dim = 1; dim <= 576; ++dim) {
    Memory own;
    ASSERT_TRUE(matches_reference(make_args(own, {.q = is_narrow() || dim % 2 == 0 ? 17 : 7,
                                                  .kv = 19,
                                                  .dim = dim,
                                                  .value_dim = 577 - dim})));
  }
  EXPECT_THAT(Plan(make_args(memory, {.dim = 72}), options).describe(),
              testing::HasSubstr("general kernel"));
  EXPECT_THAT(
      Plan(make_args(memory, {.dim = 80}), options).describe(),
      testing::AllOf(testing::HasSubstr("head dimension 80"), testing::HasSubstr(options.target)));
}

TEST_P(GpuAttention, LengthsAroundEveryBlockEdge) {
  for (const int64_t dim : {32, 64, 80, 96, 128, 256, 40}) {
    for (const int64_t n : around({2, 16, 32, 64, 128})) {
      AttentionArgs args = make({.q = n, .dim = dim});
      args.causal = 1;
      ASSERT_TRUE(matches_reference(args));
      ASSERT_TRUE(matches_reference(make({.heads = 3, .kv_heads = 1, .kv = 4 * n, .dim = dim})));
    }
  }
}

TEST_P(GpuAttention, TheGeneralKernelTakesOtherDimensions) {
  for (const int64_t dim : {1, 2, 3, 4, 5, 48, 191, 289, 575, 576}) {
    ASSERT_TRUE(matches_reference(make({.q = 9, .kv = 19, .dim = dim, .value_dim = 577 - dim})));
  }
}

TEST_P(Attention, RandomShapesStridesAndOptions) {
  for (uint32_t seed = 0; seed < seeds(on_gpu() ? 120 : 400); ++seed) {
    memory = Memory(seed);
    ASSERT_TRUE(matches_reference(random_args(memory, type))) << "seed " << seed;
  }
}

TEST_P(Attention, ScalesThatGrowVanishOrFlip) {
  for (const float scale : {0.0f, 3.0f, -2.0f, 1.0f, -1e-3f}) {
    AttentionArgs args = make({.q = 40, .dim = 8});
    args.has_scale = 1;
    args.scale = scale;
    args.causal = 1;
    EXPECT_TRUE(matches_reference(args)) << scale;
  }
}

TEST_P(CpuAttention, ErrorStaysLowOverAMillionKeys) {
  spread = 2;  // The few keys that matter among so many have large scores.
  EXPECT_TRUE(matches_reference(make_args(memory, {.q = 17, .kv = 1'000'000, .dim = 2})));
}

TEST_P(CpuAttention, WeightsMatchTheReference) {
  for (uint32_t seed = 0; seed < seeds(60); ++seed) {
    memory = Memory(seed);
    const AttentionArgs args = random_args(memory);
    const auto [batch, heads, length, dim] = args.q.shape;
    std::vector<int32_t> rows(memory.pick(1, 60));
    for (int32_t& row : rows) row = runtime::i32(memory.pick(0, length - 1));
    if (seed % 2 == 0) std::ranges::sort(rows);
    const std::vector<int32_t> chosen = {runtime::i32(heads - 1), 0};

    WeightsArgs wanted;
    wanted.weights =
        memory.poisoned(ATTNC_F32, {batch, 2, std::ssize(rows), args.k.shape[2]}, Layout::padded);
    wanted.heads = chosen.data();
    wanted.rows = rows.data();
    attention_weights(args, wanted, options);

    reference::Distance distance;
    for_each_index(Shape{batch, 2, std::ssize(rows), 1}.data(), [&](int64_t b, int64_t h, int64_t r,
                                                                    int64_t) {
      std::vector<double> expected = reference::attend(args, {}, b, chosen[h], rows[r]).weights;
      expected.resize(args.k.shape[2]);
      for (int64_t j = 0; j < std::ssize(expected); ++j) {
        const double weight = reference::at(wanted.weights, b, h, r, j);
        distance.add(weight, expected[j]);
        ASSERT_TRUE(expected[j] != 0 || weight == 0) << "a hidden key has weight, seed " << seed;
      }
    });
    ASSERT_LE(distance.relative(), 1e-5) << "seed " << seed;
    ASSERT_EQ(memory.stray_writes(wanted.weights), 0);
  }
}

}  // namespace
}  // namespace attnc::test
