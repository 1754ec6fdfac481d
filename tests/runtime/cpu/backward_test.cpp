// Gradients and dropout against the reference.
#include <cfloat>
#include <cmath>

#include "runtime/base/tensor.h"
#include "runtime/cpu/dispatch.h"
#include "tests/support/tester.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;

ATTNC_ON(Backward, ATTNC_CPUS, ATTNC_NARROW, "cuda", "cuda_f16", "cuda_bf16");
ATTNC_ON(CpuBackward, ATTNC_CPUS, ATTNC_NARROW);

/// Every gradient's elements, in one list.
std::vector<double> gradient_values(const AttentionArgs& args, const GradientArgs& g) {
  std::vector<double> all(g.d_sinks, g.d_sinks + (g.d_sinks ? args.q.shape[1] : 0));
  for (const attnc_tensor& t : {g.d_q, g.d_k, g.d_v, g.d_mask})
    std::ranges::copy(values_of(t), std::back_inserter(all));
  return all;
}

TEST_P(Backward, RandomShapesStridesAndOptions) {
  for (uint32_t seed = 0; seed < seeds(on_gpu() ? 30 : 200); ++seed) {
    memory = Memory(seed);
    AttentionArgs args = random_args(memory, type);
    if (args.k.dtype == ATTNC_I8) continue;
    args.dropout = memory.pick({0.0, 0.0, 0.1, 0.7});
    args.dropout_seed = seed;
    const Layout layout = memory.pick({Layout::bshd, Layout::padded});
    GradientArgs g = make_gradients(memory, args, on_tensor_cores() ? Layout::bshd : layout);
    if (memory.chance(0.3)) g.d_lse = memory.normal(ATTNC_F32, runtime::shape_of(args.lse));
    for (attnc_tensor* optional : {&g.d_q, &g.d_k, &g.d_mask}) {
      if (memory.chance(0.15)) *optional = {};
    }
    ASSERT_TRUE(matches_reference(args, g)) << "seed " << seed;
  }
}

TEST_P(CpuBackward, LengthsAroundEveryTileAndBlockEdge) {
  const runtime::Backend backend(&options);
  for (const int64_t dim : {32, 64, 80, 96, 128, 256, 20}) {
    const abi::Blocking b = runtime::Selection(backend, {ATTNC_F32, ATTNC_F32, dim, dim})
                                .for_backward()
                                .backward->blocking;
    for (const int64_t edge : {2, 5, 8, 11, 16, b.edge_rows, b.tile_rows, b.key_block}) {
      for (int64_t n = edge - 1; n <= edge + 1; ++n) {
        AttentionArgs args = make_args(memory, {.q = n, .dim = dim});
        args.causal = 1;
        ASSERT_TRUE(matches_reference(args, make_gradients(memory, args)));
      }
    }
    const AttentionArgs args = make_args(memory, {.q = b.item_rows + 1, .kv = 35, .dim = dim});
    ASSERT_TRUE(matches_reference(args, make_gradients(memory, args)));
  }
}

TEST_P(CpuBackward, TheBitsDoNotDependOnTheThreads) {
  for (const Shape mask :
       {Shape{1, 1, 700, 520}, {2, 1, 1, 520}, {1, 4, 700, 1}, {2, 4, 700, 520}}) {
    AttentionArgs args =
        make_args(memory, {.batch = 2, .heads = 4, .kv_heads = 2, .q = 700, .kv = 520, .dim = 4});
    args.mask = memory.normal(ATTNC_F32, mask);
    args.sinks = memory.copy<float>({0, 1, 2, -INFINITY});
    args.has_window = 1;
    args.window_left = 300;
    args.dropout = 0.2;
    const GradientArgs g = make_gradients(memory, args);
    options.threads = 1;
    ASSERT_TRUE(matches_reference(args, g));
    const std::vector<double> expected = gradient_values(args, g);
    for (const int threads : {2, 3, 7}) {
      options.threads = threads;
      run(args, options);
      run(args, g, options);
      EXPECT_TRUE(gradient_values(args, g) == expected) << threads << " threads";
    }
  }
}

TEST_P(Backward, RaggedBatchesGiveZerosToRowsThatNoSequenceUses) {
  AttentionArgs args = make({.heads = 2, .kv_heads = 1, .q = 260, .kv = 300, .dim = 8});
  args.sequences = 4;
  args.q_starts = memory.copy<int32_t>({3, 3, 210, 211, 250});
  args.kv_starts = memory.copy<int32_t>({2, 20, 170, 170, 290});
  args.kv_lengths = memory.copy<int32_t>({18, 140, 0, 120});
  args.causal = 1;
  EXPECT_TRUE(matches_reference(args, make_gradients(memory, args)));
}

TEST_P(Backward, AnyExtentMayBeZero) {
  for (const Sizes& sizes : {Sizes{.batch = 0},
                             {.heads = 0},
                             {.heads = 0, .kv_heads = 1},
                             {.q = 0, .kv = 5},
                             {.kv = 0}}) {
    const AttentionArgs args = make(sizes);
    const GradientArgs g = make_gradients(memory, args);
    EXPECT_TRUE(matches_reference(args, g));
    EXPECT_THAT(gradient_values(args, g), Each(0));
  }
}

TEST_P(Backward, AnEmptyRowHasZeroGradients) {
  AttentionArgs args = make({.q = 8, .dim = 8});
  args.softcap = 2;
  args.mask = memory.poisoned(ATTNC_F32, {1, 1, 8, 8});
  fill(args.mask,
       [](int64_t, int64_t, int64_t i, int64_t j) { return i < 4 && j < 4 ? 0 : -kInfinity; });
  GradientArgs g = make_gradients(memory, args);
  g.d_lse = memory.normal(ATTNC_F32, {1, 1, 8, 1});
  fill(slice(g.d_lse, 2, 4, 4), kNaN);
  EXPECT_TRUE(matches_reference(args, g));
  for (const attnc_tensor& t : {g.d_q, g.d_k, g.d_v, g.d_mask})
    EXPECT_THAT(values_of(slice(t, 2, 4, 4)), Each(0));
}

// Their log-sum-exp rounds to their maximum, from which each weight would come back as 1.
TEST_P(Backward, RowsWhoseScoresAreHugeKeepTheirWeights) {
  for (const double bias : {-1e9, -double{FLT_MAX}, 3e20}) {
    AttentionArgs args = make({.q = 5, .kv = 150, .dim = 8});
    args.mask = memory.poisoned(ATTNC_F32, {1, 1, 5, 150});
    fill(args.mask, [&](int64_t, int64_t, int64_t i, int64_t) { return i == 2 ? bias : 0; });
    fill(slice(args.q, 2, 2, 1), 0.0);
    EXPECT_TRUE(matches_reference(args, make_gradients(memory, args))) << bias;
  }
}

TEST_P(Backward, ASinkAmongHugeScoresKeepsItsShare) {
  AttentionArgs args = make({.q = 11, .kv = 3, .dim = 8});
  args.mask = memory.poisoned(ATTNC_F32, {1, 1, 11, 3});
  fill(args.mask, -1e9);
  fill(args.q, 0.0);
  args.sinks = memory.copy<float>({-1e9});
  EXPECT_TRUE(matches_reference(args, make_gradients(memory, args)));
}

// Each gradient is checked alone, since those of the values would hide an error in the others.
TEST_P(Backward, KeysAndValuesMayShareAnOffset) {
  for (const attnc_dtype stored : {ATTNC_F16, ATTNC_BF16}) {
    // bf16 arithmetic rounds dS, which the keys' offset then multiplies. It rounds f16 values too.
    if (target == "avx512-bf16") {  // There, the backward pass of i8 is in bf16 too.
      const double allowed = reference::tolerance(stored, "bf16") * (stored == ATTNC_BF16 ? 2 : 8);
      spread = std::max(1.0, allowed / reference::tolerance(stored, name_of(arithmetic)));
    }
    for (const double dropout : {0.0, 0.2}) {
      AttentionArgs args = make({.q = 70, .kv = 256, .dim = 32, .type = stored});
      for (const auto& [t, offset] : {std::pair{args.k, 4}, {args.v, 30}})
        fill(t, [&](auto... index) { return reference::at(t, index...) + offset; });
      args.dropout = dropout;
      const GradientArgs all = make_gradients(memory, args);
      for (const auto wanted : {&GradientArgs::d_q, &GradientArgs::d_k}) {
        GradientArgs one;
        one.d_out = all.d_out;
        one.*wanted = all.*wanted;
        EXPECT_TRUE(matches_reference(args, one));
      }
    }
  }
}

// A tile's unused rows have scores of 0, which would be far above these rows' peaks.
TEST_P(Backward, EveryScoreMayBeFarBelowZero) {
  const AttentionArgs args = make({.q = 20, .dim = 64});
  fill(args.q, 0.0);
  fill(slice(args.q, 3, 0, 1), 32);
  fill(slice(args.k, 3, 0, 1), -34);
  GradientArgs g = make_gradients(memory, args);
  g.d_q = {};  // The keys' offset would multiply its rounding.
  spread = 32;
  EXPECT_TRUE(matches_reference(args, g));
}

TEST_P(Backward, ScalesThatGrowVanishOrFlip) {
  for (const float scale : {0.0f, 3.0f, -2.0f, -1e-3f}) {
    AttentionArgs args = make({.q = 40, .dim = 8});
    args.has_scale = 1;
    args.scale = scale;
    spread = std::max(1.0f, std::abs(scale));
    EXPECT_TRUE(matches_reference(args, make_gradients(memory, args))) << scale;
  }
}

TEST_P(CpuBackward, DropoutKeepsItsShareWithoutAPattern) {
  constexpr int64_t kSide = 256;
  AttentionArgs args = make_args(memory, {.batch = 2, .heads = 2, .q = kSide, .dim = 2});
  WeightsArgs wanted;
  wanted.weights = memory.poisoned(ATTNC_F32, {2, 2, kSide, kSide});
  const auto draw = [&](double rate, uint64_t seed) {
    args.dropout = rate;
    args.dropout_seed = seed;
    attention_weights(args, wanted, options);
    return values_of(wanted.weights);
  };
  EXPECT_THAT(draw(1, 0), Each(0));
  std::vector<double> all = draw(0.25, 0);
  std::ranges::copy(draw(0.25, 1), std::back_inserter(all));
  const auto count = std::ssize(all);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(all, 0)) / count, 0.25, 3e-3);
  // The next key, row, head, sequence and seed are each independent, to about five deviations.
  for (const int64_t gap : {int64_t{1}, kSide, kSide + 1, count / 8, count / 4, count / 2}) {
    double both = 0;
    for (int64_t n = gap; n < count; ++n) both += all[n] == 0 && all[n - gap] == 0 ? 1 : 0;
    EXPECT_NEAR(both / static_cast<double>(count - gap), 0.0625, 2.5e-3) << gap;
  }
}

TEST(BackwardValidation, BadArgumentsAreNamedAndNothingIsWritten) {
  Memory memory;
  const AttentionArgs sound = make_args(memory, {.heads = 2, .q = 5, .kv = 8});
  const GradientArgs wanted = make_gradients(memory, sound);
  const auto refusal = [&](auto plant, attnc_status status = ATTNC_INVALID_ARGUMENT) {
    AttentionArgs args = sound;
    GradientArgs g = wanted;
    plant(args, g);
    std::string message = error_of(attnc_attention_backward(&args, &g, nullptr), status);
    EXPECT_THAT(gradient_values(sound, wanted), Each(IsNan())) << message;
    return message;
  };
  EXPECT_THAT(refusal([](auto& a, auto&) { a.lse = {}; }), HasSubstr("needs lse"));
  EXPECT_THAT(refusal([](auto& a, auto&) { a.lse.shape[2] = 4; }), HasSubstr("lse has shape"));
  EXPECT_THAT(refusal([](auto& a, auto&) { a.dropout = NAN; }), HasSubstr("dropout is nan"));
  EXPECT_THAT(refusal([](auto&, auto& g) { g.d_out = {}; }), HasSubstr("d_out is absent"));
  EXPECT_THAT(refusal([](auto&, auto& g) { g.d_k.shape[2] = 5; }), HasSubstr("d_k has shape"));
  EXPECT_THAT(refusal([](auto&, auto& g) { g.d_k.strides[1] = 0; }), HasSubstr("overlap"));
  EXPECT_THAT(refusal([](auto&, auto& g) { g.d_v = g.d_k; }), HasSubstr("same memory as d_v"));
  EXPECT_THAT(refusal([](auto&, auto& g) { g.d_q = g.d_out; }), HasSubstr("same memory as d_out"));
  EXPECT_THAT(refusal([](auto&, auto& g) { g.d_mask = g.d_q; }), HasSubstr("the mask is absent"));
  EXPECT_THAT(refusal([&](auto&, auto& g) { g.d_sinks = memory.copy<float>({0, 0}); }),
              HasSubstr("no sinks"));
  EXPECT_THAT(refusal(
                  [&](auto& a, auto&) {
                    a.page_table = a.kv_lengths = memory.copy<int32_t>({0});
                    a.pages_per_sequence = 1;
                  },
                  ATTNC_UNSUPPORTED),
              HasSubstr("paged"));
}

}  // namespace
}  // namespace attnc::test
