// The choice of an arithmetic, and the inputs that quantising makes hard.
#include <cmath>

#include "runtime/cpu/dispatch.h"
#include "tests/support/layers.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"
#include "tools/reference/layer.h"

namespace attnc::test {
namespace {

using testing::Each;
using testing::EndsWith;
using testing::HasSubstr;

ATTNC_ON(Choice, ATTNC_CPUS, ATTNC_NARROW);
ATTNC_ON(Quantising, ATTNC_CPUS, ATTNC_NARROW);

template <class Change>
void change(const attnc_tensor& t, Change new_value) {
  fill(t, [&](int64_t b, int64_t h, int64_t i, int64_t x) {
    return new_value(reference::at(t, b, h, i, x), i, x);
  });
}

TEST_P(Choice, TheFastestPermittedKernelRuns) {
  const bool has_bf16 = target == "avx512-bf16";
  const bool has_i8 = has_bf16 || target == "avx512-vnni";
  const std::string i16 = target.starts_with("avx") ? "i16" : "f32";
  const auto chosen = [&](const char* permitted, const Sizes& sizes) {
    options.arithmetic = permitted;
    const std::string text = Plan(make_args(memory, sizes), options).describe();
    return text.substr(text.rfind("arithmetic=") + 11);
  };
  EXPECT_EQ(chosen("f32", {.q = 33, .type = ATTNC_BF16}), "f32");
  EXPECT_EQ(chosen("i16", {.q = 33}), i16);
  EXPECT_EQ(chosen("bf16", {.q = 33}), has_bf16 ? "bf16" : i16);
  EXPECT_EQ(chosen("i8", {.q = 33, .dim = 72}), has_i8 ? "i8" : i16);
  EXPECT_EQ(chosen("i8", {.q = 16, .kv = 300}), "f32");
  EXPECT_EQ(chosen("i8", {.q = 16, .kv = 300, .dim = 72}), "f32");
  EXPECT_EQ(chosen("i16", {.heads = 33, .kv_heads = 1, .kv = 25}), i16);
  // The short schedule, which the tests of a narrow arithmetic turn off, has only f32.
  EXPECT_EQ(chosen("i16", {.q = 33, .kv = 24}), is_narrow() ? i16 : "f32");

  // Integers are only ever asked for.
  EXPECT_EQ(chosen(nullptr, {.q = 33, .type = ATTNC_BF16}), has_bf16 ? "bf16" : "f32");
  EXPECT_EQ(chosen(nullptr, {.q = 33, .type = ATTNC_BF16, .cache = ATTNC_I8}), "f32");
  EXPECT_EQ(chosen(nullptr, {.q = 33, .cache = ATTNC_BF16}), "f32");
  EXPECT_EQ(chosen(nullptr, {.q = 33, .type = ATTNC_F16}), "f32");
}

// A narrow kernel that quietly fell back to f32 would pass every other test.
TEST_P(Choice, TheErrorIsThatOfTheArithmeticNamed) {
  const AttentionArgs args = make_args(memory, {.q = 100, .kv = 300});
  ASSERT_TRUE(matches_reference(args));
  EXPECT_THAT(Plan(args, options).describe(), EndsWith(std::string(name_of(arithmetic))));
  EXPECT_GT(reference::compare(args).output.relative(), is_narrow() ? bound(ATTNC_F32) / 8 : 0);
}

TEST_P(Choice, ALayerGoesByItsInputAndItsWeightsTogether) {
  const LayerConfig config = make_config(memory, 64, 2, 2, 32, ATTNC_BF16);
  const LayerArgs args = make_call(memory, config, 1, 30);
  options.arithmetic = nullptr;
  Layer(config, options).run(args);
  EXPECT_LE(reference::compare_layer(config, args).relative(), 1e-5);
}

TEST(ArithmeticValidation, AnUnknownNameIsRefused) {
  Memory memory;
  const AttentionArgs args = make_args(memory, {});
  Options options;
  for (const char* name : {"", "i4", "f16", "I8"}) {
    options.arithmetic = name;
    EXPECT_THAT(error_of(attnc_attention(&args, &options)),
                HasSubstr("must be f32, bf16, i16 or i8"));
  }
}

TEST_P(Quantising, AHiddenOrLaterRowOfAnySizeCostsTheOthersNothing) {
  for (const int64_t dim : {64, 20}) {
    AttentionArgs args = make_args(memory, {.q = 90, .dim = dim});
    args.causal = 1;
    args.mask = memory.poisoned(ATTNC_BOOL, {1, 1, 1, 90});
    fill(args.mask, [](int64_t, int64_t, int64_t, int64_t j) { return j % 7 != 3; });
    ASSERT_TRUE(matches_reference(args));
    const attnc_tensor earlier = slice(args.out, 2, 0, 60);
    const std::vector<double> expected = values_of(earlier);
    const auto is_unseen = [](int64_t j) { return j >= 60 || j % 7 == 3; };
    change(args.q, [](double x, int64_t i, int64_t) { return i >= 60 ? x * 1e30 : x; });
    change(args.v, [&](double x, int64_t j, int64_t) { return is_unseen(j) ? x * 1e37 : x; });
    for (const double key : {1e30, kInfinity, kNaN}) {
      change(args.k, [&](double x, int64_t j, int64_t) { return is_unseen(j) ? key : x; });
      run(args, options);
      EXPECT_EQ(values_of(earlier), expected) << key;
    }
  }
}

TEST_P(Quantising, RowsMayDifferInSizeByAnyFactor) {
  const AttentionArgs args = make_args(memory, {.q = 40, .kv = 200});
  for (const double factor : {1e-25, 1e25}) {
    change(args.q, [&](double x, int64_t, int64_t) { return x * factor; });
    change(args.k, [&](double x, int64_t, int64_t) { return x / factor; });
    change(args.v, [&](double x, int64_t j, int64_t) { return j % 5 == 0 ? x * 100 : x; });
    EXPECT_TRUE(matches_reference(args)) << factor;
    change(args.v, [&](double x, int64_t, int64_t) { return x * factor; });
    EXPECT_TRUE(matches_reference(args)) << factor;
  }
}

// As in real models, the queries are small where the keys are large.
TEST_P(Quantising, AFewComponentsAreOutliers) {
  const AttentionArgs args = make_args(memory, {.q = 60, .kv = 300});
  change(args.k, [](double k, int64_t, int64_t x) { return x == 5 || x == 40 ? k * 10 : k; });
  change(args.q, [](double q, int64_t, int64_t x) { return x == 5 || x == 40 ? q / 10 : q; });
  change(args.v, [](double v, int64_t, int64_t x) { return x == 9 ? v * 10 : v; });
  spread = 2;
  EXPECT_TRUE(matches_reference(args));
}

TEST_P(Quantising, KeysAndValuesShareAnOffset) {
  const AttentionArgs args = make_args(memory, {.q = 60, .kv = 300});
  change(args.k, [](double k, int64_t, int64_t x) { return k + (x % 2 == 0 ? 2 : -2); });
  change(args.v, [](double v, int64_t, int64_t) { return v + 4; });
  EXPECT_TRUE(matches_reference(args));
}

// The first key takes most of the weight and has a small value, so the rest must not round to 0.
TEST_P(Quantising, TheFirstKeyIsASink) {
  AttentionArgs args = make_args(memory, {.q = 60, .kv = 300});
  args.mask = memory.poisoned(ATTNC_F32, {1, 1, 1, 300});
  fill(args.mask, [](int64_t, int64_t, int64_t, int64_t j) { return j == 0 ? 8 : 0; });
  change(args.v, [](double v, int64_t j, int64_t) { return j == 0 ? v / 100 : v + 0.5; });
  EXPECT_TRUE(matches_reference(args));
}

// Each other weight is under half a step of i8, or of i16, and together they are far from nothing.
TEST_P(Quantising, WeightsBesideASinkKeepTheirSum) {
  for (const double sink : {5.5, 6.3, 7.0, 9.1, 10.0}) {
    AttentionArgs args = make_args(memory, {.q = 20, .kv = 256});
    args.mask = memory.poisoned(ATTNC_F32, {1, 1, 1, 256});
    fill(args.mask, [&](int64_t, int64_t, int64_t, int64_t j) { return j == 0 ? sink : 0; });
    EXPECT_TRUE(matches_reference(args)) << sink;
    fill(args.q, 0);
    fill(args.v, 1);
    EXPECT_TRUE(matches_reference(args)) << sink;
  }
}

TEST_P(Quantising, SmallValuesKeepTheirAccuracy) {
  const AttentionArgs args = make_args(memory, {.q = 20, .kv = 64});
  change(args.v, [](double x, int64_t, int64_t) { return x * 1e-31; });
  EXPECT_TRUE(matches_reference(args));
}

TEST_P(Quantising, RowsOfZeros) {
  const AttentionArgs args = make_args(memory, {.q = 40, .kv = 70});
  for (const attnc_tensor& t : {args.q, args.k, args.v})
    change(t, [](double x, int64_t i, int64_t) { return i % 3 == 0 ? 0 : x; });
  EXPECT_TRUE(matches_reference(args));
  fill(args.v, 0);
  run(args, options);
  EXPECT_THAT(values_of(args.out), Each(0));
}

// Every element is at its last level, so any overflow of a sum would flip its sign. The single
// component of each 16 becomes such a row under i8's rotation.
TEST_P(Quantising, TheLargestSumsFit) {
  for (const int64_t dim : {1, 2, 16, 17, 64, 256, 576}) {
    for (const int64_t spacing : {1, 16}) {
      for (const double sign : {1, -1}) {
        const AttentionArgs args = make_args(memory, {.q = 17, .kv = 512, .dim = dim});
        change(args.q, [&](double, int64_t, int64_t x) { return x % spacing == 0 ? 1 : 0; });
        change(args.k, [&](double, int64_t, int64_t x) { return x % spacing == 0 ? sign : 0; });
        fill(args.v, sign * 3);
        EXPECT_TRUE(matches_reference(args)) << dim << " " << spacing << " " << sign;
      }
    }
  }
}

// A log-sum-exp from other scores would make the weights of such rows sum to anything from 0.3
// to 2. With d_out all ones, d_v sums to the number of rows.
TEST_P(Quantising, TheBackwardPassNormalisesItsOwnScores) {
  const AttentionArgs args = make_args(memory, {.q = 50, .kv = 200});
  change(args.q, [](double x, int64_t, int64_t) { return x * 40; });
  const GradientArgs g = make_gradients(memory, args);
  fill(g.d_out, [](int64_t, int64_t, int64_t i, int64_t x) { return i == x ? 1 : 0; });
  run(args, options);
  run(args, g, options);
  for (int64_t row = 0; row < 50; ++row) {
    double total = 0;
    for (const double weight : values_of(slice(g.d_v, 3, row, 1))) total += weight;
    EXPECT_NEAR(total, 1, is_narrow() ? 0x1p-8 : 1e-4) << row;
  }
}

TEST_P(Quantising, ThirtyTwoThousandTokensNeedLittleScratch) {
  AttentionArgs args = make_args(memory, {.dim = 128});
  for (attnc_tensor* t : {&args.q, &args.k, &args.v, &args.out, &args.lse}) t->shape[2] = 32768;
  options.threads = 8;
  EXPECT_LT(Plan(args, options).workspace_size(), 64 << 20);
}

}  // namespace
}  // namespace attnc::test
