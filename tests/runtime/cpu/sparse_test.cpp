// Latent attention, and chosen keys.
#include <numeric>

#include "runtime/base/tensor.h"
#include "tests/support/allocations.h"
#include "tests/support/tester.h"

namespace attnc::test {
namespace {

using testing::HasSubstr;

ATTNC_ON(Latent, ATTNC_CPUS, ATTNC_NARROW);
ATTNC_ON(Chosen, ATTNC_CPUS, ATTNC_NARROW);

TEST_P(Latent, ValuesMayBeAViewOfTheKeys) {
  for (const attnc_dtype cache : {ATTNC_F32, ATTNC_BF16, ATTNC_I8, ATTNC_Q8_0, ATTNC_Q4_0}) {
    for (const int64_t heads : {3, 16, 40}) {
      const bool absorbed = memory.chance(0.6);
      AttentionArgs args = make_args(memory, {.heads = heads,
                                              .kv_heads = 1,
                                              .q = heads == 16 ? 1 : 2,
                                              .kv = memory.pick(2, 300),
                                              .dim = absorbed ? 576 : 192,
                                              .value_dim = absorbed ? 512 : 128,
                                              .cache = cache});
      args.causal = 1;
      args.v = slice(args.k, 3, 0, args.v.shape[3]);
      args.v_scales = args.k_scales;
      ASSERT_TRUE(matches_reference(args));
      if (!options.library) {
        EXPECT_THAT(Plan(args, options).describe(), HasSubstr("specialised"));
      }
    }
  }
}

TEST_P(Chosen, EveryOptionMatchesTheReference) {
  for (uint32_t seed = 0; seed < seeds(100); ++seed) {
    memory = Memory(seed);
    AttentionArgs args = random_args(memory);
    choose_keys(memory, args, memory.pick({0, 1, 9, 70, 300, args.q.shape[2] > 5 ? 20 : 2500}));
    ASSERT_TRUE(matches_reference(args)) << "seed " << seed;
  }
}

TEST_P(Chosen, ManyHeadsShareAListInARaggedBatch) {
  AttentionArgs args =
      make_args(memory, {.heads = 120, .kv_heads = 2, .q = 5, .kv = 90, .dim = 32});
  args.k.shape[2] = args.v.shape[2] = 40;  // so that the keys chosen are in every sequence
  choose_keys(memory, args, 25);
  args.k.shape[2] = args.v.shape[2] = 90;
  args.causal = 1;
  args.sequences = 3;
  args.q_starts = memory.copy<int32_t>({0, 1, 1, 5});
  args.kv_starts = memory.copy<int32_t>({0, 40, 40, 90});
  EXPECT_TRUE(matches_reference(args));
}

TEST_P(Chosen, TheBitsDoNotDependOnThreadsOrPadding) {
  for (const int64_t heads : {4, 60}) {
    AttentionArgs args = make_args(memory, {.heads = heads, .kv_heads = 1, .kv = 3000, .dim = 32});
    std::vector<int32_t> keys(4000, -1);
    std::iota(keys.begin(), keys.begin() + 2300, 500);
    std::ranges::shuffle(keys.begin(), keys.begin() + 2300, memory.random());
    args.indices = keys.data();
    args.index_heads = 1;
    args.index_count = 2300;
    options.threads = 1;
    ASSERT_TRUE(matches_reference(args));
    const std::vector<double> alone = values_of(args.out);
    for (const int64_t threads : {2, 7}) {
      options.threads = threads;
      args.index_count = threads == 2 ? 2300 : 4000;
      fill(args.out, kNaN);
      run(args, options);
      EXPECT_EQ(values_of(args.out), alone);
    }
  }
}

// The keys lie a page apart, and only the pages of the chosen and visible ones can be read.
TEST_P(Chosen, NoOtherKeyIsRead) {
  constexpr int64_t kPage = 4096;
  AttentionArgs args = make_args(memory, {.heads = 4, .kv_heads = 1, .kv = 1});
  args.k = attnc_bhsd(memory.scattered(4, 256, 1000 * kPage), ATTNC_F32, 1, 1, 3001, 64);
  args.k.strides[2] = kPage / sizeof(float);
  for (const int64_t key : {0, 1000, 2000})
    fill(slice(args.k, 2, key, 1), static_cast<double>(key) / 1000);
  args.v = args.k;
  args.indices = memory.copy<int32_t>({2000, -1, 2999, 0, 1000});
  args.index_heads = 1;
  args.index_count = 5;
  args.causal = 1;
  args.has_q_offset = 1;
  args.q_offset = 2500;
  EXPECT_TRUE(matches_reference(args));
}

TEST_P(Chosen, ABadListIsRefusedBeforeAnythingIsWritten) {
  AttentionArgs args = make_args(memory, {.heads = 4, .kv_heads = 2, .q = 2, .kv = 9});
  args.index_heads = 1;
  args.index_count = 3;
  const auto refusal = [&](const std::vector<int32_t>& second) {
    std::vector<int32_t> lists = {0, -1, -1};
    lists.insert(lists.end(), second.begin(), second.end());
    args.indices = lists.data();
    return error_of(attnc_attention(&args, &options));
  };
  EXPECT_THAT(refusal({7, 2, 7}), HasSubstr("a repeated key, 7, for query 1"));
  EXPECT_THAT(refusal({1, 9, 2}), HasSubstr("indices has 9"));
  EXPECT_THAT(refusal({1, -2, 2}), HasSubstr("indices has -2"));
  args.index_heads = 4;
  EXPECT_THAT(refusal({}), HasSubstr("indices has 4 heads"));
  args.index_heads = 0;
  EXPECT_THAT(refusal({}), HasSubstr("indices has 0 heads"));
  args.index_heads = 1;
  args.indices = nullptr;
  EXPECT_THAT(error_of(attnc_attention(&args, &options)), HasSubstr("indices is null"));
  EXPECT_THAT(values_of(args.out), testing::Each(testing::IsNan()));
}

TEST_P(Chosen, WhatCannotTakeThemSaysSo) {
  AttentionArgs args = make_args(memory, {.kv = 9});
  const Plan plan(args, options);
  choose_keys(memory, args, 3);
  Workspace workspace = plan.workspace();
  EXPECT_THAT(error_of(attnc_plan_run(plan.get(), &args, workspace.data(), workspace.size())),
              HasSubstr("at most 0 chosen keys"));
  const GradientArgs gradients = make_gradients(memory, args);
  const WeightsArgs weights;
  const StatisticsArgs statistics;
  const auto unsupported = [](attnc_status status) {
    EXPECT_THAT(error_of(status, ATTNC_UNSUPPORTED), HasSubstr("as a boolean mask"));
  };
  unsupported(attnc_attention_backward(&args, &gradients, &options));
  unsupported(attnc_attention_weights(&args, &weights, &options));
  unsupported(attnc_attention_statistics(&args, &statistics, &options));
  args.dropout = 0.5;
  unsupported(attnc_attention(&args, &options));
}

TEST_P(Chosen, APlanDoesNotAllocate) {
  AttentionArgs args = make_args(memory, {.q = 3, .kv = 500});
  choose_keys(memory, args, 100);
  options.threads = 1;
  const Plan plan(args, options);
  Workspace workspace = plan.workspace();
  const int64_t before = allocations().count;
  plan.run(args, workspace);
  EXPECT_EQ(allocations().count, before);
}

}  // namespace
}  // namespace attnc::test
