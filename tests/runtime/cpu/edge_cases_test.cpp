// Inputs of the kinds that have broken other attention kernels.
#include <cfloat>
#include <cmath>

#include "runtime/abi/cpu.h"
#include "runtime/base/tensor.h"
#include "tests/support/tester.h"
#include "tools/reference/attention.h"

namespace attnc::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsNan;
using testing::Not;

ATTNC_ON(EdgeCase, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW, ATTNC_GPUS);
ATTNC_ON(BeyondF16, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW, "cuda", "cuda_bf16",
         "cuda_90a_bf16");
ATTNC_ON(InF32, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW, "cuda");
ATTNC_ON(TooSlowToEmulate, ATTNC_CPUS, "cuda_bf16");

// One size for the decode schedule and one for prefill.
constexpr std::array<int64_t, 2> kRowCounts = {3, 50};

void set_rows(const attnc_tensor& t, std::vector<double> by_row) {
  fill(t, [&](int64_t, int64_t, int64_t i, int64_t) { return by_row[i]; });
}

TEST_P(EdgeCase, EmptyRowsAreZero) {
  AttentionArgs args = make({.q = 8, .dim = 8});
  args.mask = memory.poisoned(ATTNC_BOOL, {1, 1, 8, 8});
  fill(args.mask, [](int64_t, int64_t, int64_t i, int64_t j) { return i < 4 && j < 4; });
  ASSERT_TRUE(matches_reference(args));
  EXPECT_THAT(values_of(slice(args.out, 2, 4, 4)), Each(0));
  EXPECT_THAT(values_of(slice(args.lse, 2, 4, 4)), Each(-kInfinity));

  const float sink = 1.25;
  args.sinks = memory.copy<float>({sink});
  run(args, options);
  EXPECT_THAT(values_of(slice(args.out, 2, 4, 4)), Each(0));
  EXPECT_THAT(values_of(slice(args.lse, 2, 4, 4)), Each(sink));

  args.sinks = nullptr;
  fill(args.v, kNaN);
  run(args, options);
  EXPECT_THAT(values_of(slice(args.out, 2, 4, 4)), Each(0));
}

TEST_P(EdgeCase, FirstBlockWhollyHidden) {
  AttentionArgs args = make({.q = 600});
  args.mask = memory.poisoned(ATTNC_F32, {1, 1, 600, 600});
  fill(args.mask, [](int64_t, int64_t, int64_t i, int64_t j) {
    return j <= i && i - j < 10 ? 0 : -kInfinity;
  });
  EXPECT_TRUE(matches_reference(args));
}

TEST_P(EdgeCase, LowestFloatMaskIsVisible) {
  for (const int64_t rows : kRowCounts) {
    AttentionArgs args = make({.q = rows, .kv = 300});
    args.mask = memory.poisoned(ATTNC_F32, {1, 1, rows, 300});
    fill(args.mask, [](int64_t, int64_t, int64_t i, int64_t) { return i == 1 ? -FLT_MAX : 0; });
    EXPECT_TRUE(matches_reference(args));
    EXPECT_THAT(values_of(slice(args.out, 2, 1, 1)), Each(testing::AllOf(Not(IsNan()), Not(0))));
  }
}

TEST_P(BeyondF16, NoFiniteStandInBeatsALowScore) {
  for (const double q : {-2e4, -3e38}) {
    AttentionArgs args = make({.kv = 2, .dim = 1});
    fill(args.q, q);
    set_rows(args.k, {1, 0});
    set_rows(args.v, {1, 100});
    args.causal = args.has_q_offset = 1;
    run(args, options);
    EXPECT_THAT(values_of(args.out), Each(1));
    args.causal = 0;
    args.mask = attnc_bhsd(memory.copy<uint8_t>({1, 0}), ATTNC_BOOL, 1, 1, 1, 2);
    run(args, options);
    EXPECT_THAT(values_of(args.out), Each(1));
  }
}

TEST_P(BeyondF16, AScoreThatOverflowsDownwardsIsStillVisible) {
  const AttentionArgs args = make({});
  fill(args.q, -1e30);
  fill(args.k, 1e30);
  run(args, options);
  EXPECT_EQ(values_of(args.out), values_of(args.v));
}

TEST_P(EdgeCase, GarbagePastTheLength) {
  for (const int64_t rows : kRowCounts) {
    AttentionArgs args = make({.batch = 4, .q = rows, .kv = 128});
    args.kv_lengths = memory.copy<int32_t>({32, 64, 96, 48});
    ASSERT_TRUE(matches_reference(args));
    const std::vector<double> clean = values_of(args.out);
    for (int64_t b = 0; b < 4; ++b) {
      for (const attnc_tensor& t : {args.k, args.v}) {
        fill(slice(slice(t, 0, b, 1), 2, args.kv_lengths[b], 128 - args.kv_lengths[b]), kNaN);
      }
    }
    run(args, options);
    EXPECT_EQ(values_of(args.out), clean);
  }
}

TEST_P(EdgeCase, NaNReachesJustTheRowsThatUseIt) {
  for (const attnc_dtype stored : {ATTNC_F32, ATTNC_F16, ATTNC_BF16}) {
    for (const int64_t rows : kRowCounts) {
      for (const float softcap : {0.0f, 20.0f}) {
        AttentionArgs args = make({.q = rows, .kv = 1300, .type = stored});
        args.softcap = softcap;
        args.causal = 1;
        fill(slice(slice(args.q, 2, 1, 1), 3, 5, 1), kNaN);
        fill(slice(args.k, 2, 1299, 1), kNaN);  // hidden from all but the last row
        EXPECT_TRUE(matches_reference(args));
        EXPECT_THAT(values_of(slice(args.out, 2, 0, 1)), Each(Not(IsNan())));
        EXPECT_THAT(values_of(slice(args.out, 2, 1, 1)), Each(IsNan()));
        EXPECT_THAT(values_of(slice(args.out, 2, rows - 1, 1)), Each(IsNan()));
        fill(slice(args.v, 2, 0, 1), kNaN);
        run(args, options);
        EXPECT_THAT(values_of(args.out), Each(IsNan()));
      }
    }
  }
}

TEST_P(BeyondF16, RoundingAtTheMaximum) {
  const AttentionArgs args = make({.type = ATTNC_BF16});
  for (const attnc_tensor& t : {args.q, args.k, args.v}) fill(t, 133120);
  run(args, options);
  EXPECT_THAT(values_of(args.out), Each(133120));
}

TEST_P(InF32, HugeFiniteInputsGiveFiniteOutputs) {
  for (const int64_t rows : kRowCounts) {
    AttentionArgs args = make({.q = rows, .kv = 2100});
    fill(args.q, 4e18);  // q.k overflows, but the score does not
    fill(args.k, 4e18);
    fill(args.v, 3e38);
    EXPECT_TRUE(matches_reference(args));

    args.has_scale = 1;  // scale * q overflows, but the score does not
    args.scale = 1e10;
    fill(args.q, 1e30);
    fill(args.k, 1e-30);
    EXPECT_TRUE(matches_reference(args));
  }
}

TEST_P(EdgeCase, AMeanOfTheLargestValuesIsFinite) {
  for (const attnc_dtype stored : {ATTNC_F32, ATTNC_F16, ATTNC_BF16}) {
    for (const auto& [rows, keys] : {std::pair{50, 2}, {50, 70}, {8, 1100}}) {
      const AttentionArgs args = make({.q = rows, .kv = keys, .type = stored});
      const double largest = runtime::largest_finite(args.v.dtype);
      fill(args.v,
           [&](int64_t, int64_t, int64_t, int64_t x) { return x % 2 ? largest : -largest; });
      EXPECT_TRUE(matches_reference(args));

      fill(slice(args.v, 2, 1, 1), kInfinity);
      run(args, options);
      EXPECT_THAT(values_of(args.out), Each(kInfinity));
    }
  }
}

TEST_P(BeyondF16, OffsetsBeyond32Bits) {
  for (const int64_t stride : {(int64_t{1} << 25) + 64, (int64_t{1} << 31) + 64}) {
    for (const int64_t rows : kRowCounts) {
      const int64_t keys = 3 + ((int64_t{1} << 31) / stride);
      // An f32 query keeps a GPU off its tensor cores.
      AttentionArgs args = make({.batch = 2,
                                 .q = rows,
                                 .kv = keys,
                                 .type = on_gpu() ? type : ATTNC_BF16,
                                 .cache = ATTNC_BF16});
      for (attnc_tensor* t : {&args.k, &args.v}) {
        const std::vector<double> values = values_of(*t);
        *t = {memory.scattered(keys, 256, 2 * stride),
              ATTNC_BF16,
              {2, 1, keys, 64},
              {64, 0, stride, 1}};
        fill(*t, [next = values.begin()](auto...) mutable { return *next++; });
      }
      EXPECT_TRUE(matches_reference(args));
    }
  }
}

TEST_P(TooSlowToEmulate, ALargeGrid) {
  if (on_gpu() && gpu_is_emulated()) GTEST_SKIP() << "this needs a real GPU";
  // Batches repeat through a stride of 0, which spares the memory and not the work.
  AttentionArgs args = make({.heads = 8, .q = 4, .type = ATTNC_BF16});
  for (attnc_tensor* t : {&args.q, &args.k, &args.v}) {
    t->shape[0] = 65536;
    t->strides[0] = 0;
  }
  args.out = memory.poisoned(ATTNC_BF16, {65536, 8, 4, 64});
  args.lse = memory.poisoned(ATTNC_F32, {65536, 8, 4, 1});
  run(args, options);
  EXPECT_LE(reference::compare(args, {}, 101).output.relative(), 8e-3);
  EXPECT_THAT(values_of(args.lse), Each(Not(IsNan())));
}

TEST_P(EdgeCase, BroadcastStrides) {
  for (const int64_t rows : kRowCounts) {
    AttentionArgs args = make({.batch = 2, .heads = 3, .q = rows, .kv = 70});
    args.k.strides[0] = args.k.strides[1] = args.v.strides[1] = args.v.strides[2] = 0;
    args.mask = memory.poisoned(ATTNC_BOOL, {2, 1, rows, 1});
    fill(args.mask, [](int64_t b, int64_t, int64_t i, int64_t) { return (b + i) % 2; });
    EXPECT_TRUE(matches_reference(args));
    args.mask.shape[3] = 70;
    args.mask.strides[3] = 0;
    EXPECT_TRUE(matches_reference(args));
  }
}

TEST_P(EdgeCase, CausalWithUnequalLengthsLinesUpTheEnds) {
  AttentionArgs args = make({.q = 2, .kv = 5, .dim = 1});
  args.causal = 1;
  fill(args.q, 0);
  set_rows(args.v, {0, 0, 0, 4, 6});
  run(args, options);
  EXPECT_THAT(values_of(slice(args.out, 3, 0, 1)),
              ElementsAre(testing::DoubleNear(1, 1e-6), testing::DoubleNear(2, 1e-6)));
}

TEST_P(EdgeCase, OddHeadDimensions) {
  EXPECT_TRUE(matches_reference(make({.q = 33, .dim = 80})));
  EXPECT_TRUE(matches_reference(make({.q = 33, .dim = 100})));
  EXPECT_TRUE(matches_reference(make({.q = 33, .dim = 8, .value_dim = 10})));
}

TEST_P(EdgeCase, ZeroLengths) {
  const AttentionArgs no_keys = make({.q = 5, .kv = 0});
  ASSERT_TRUE(matches_reference(no_keys));
  EXPECT_THAT(values_of(no_keys.out), Each(0));
  for (const Sizes& sizes : {Sizes{.batch = 0}, Sizes{.heads = 0}, Sizes{.heads = 0, .kv_heads = 2},
                             Sizes{.q = 0, .kv = 9}}) {
    AttentionArgs args = make(sizes);
    args.q.data = args.out.data = nullptr;
    EXPECT_EQ(attnc_attention(&args, &options), ATTNC_OK) << attnc_last_error();
  }

  AttentionArgs ragged = make({.q = 2, .kv = 40});
  ragged.sequences = 4;
  ragged.q_starts = memory.copy<int32_t>({0, 0, 1, 1, 2});
  ragged.kv_starts = memory.copy<int32_t>({0, 10, 20, 20, 40});
  EXPECT_TRUE(matches_reference(ragged));
}

TEST_P(BeyondF16, SoftcapLeavesHiddenKeysHidden) {
  AttentionArgs args = make({.kv = 2});
  args.softcap = 1;
  args.mask = attnc_bhsd(memory.copy<float>({0, -INFINITY}), ATTNC_F32, 1, 1, 1, 2);
  set_rows(args.v, {0, 1e30});
  run(args, options);
  EXPECT_THAT(values_of(args.out), Each(0));
}

TEST_P(EdgeCase, SplitBoundaries) {
  for (const int64_t keys : {257, 1023, 1024, 1025, 2049, 65537}) {
    EXPECT_TRUE(matches_reference(make({.kv = keys, .dim = 32})));
  }
}

}  // namespace
}  // namespace attnc::test
