// The cases that only a GPU has. Like those in tests/runtime, they also run on a real one.
#include <cmath>

#include "custom.h"
#include "custom_text.h"
#include "runtime/call/library.h"
#include "runtime/cuda/launch.h"
#include "tests/support/tester.h"
#include "tools/reference/attention.h"

namespace attnc::test {
namespace {

using testing::Each;
using testing::IsNan;
using testing::Not;

ATTNC_ON(OnGpu, ATTNC_GPUS);

TEST_P(OnGpu, ASpecsScoreMaskAndParams) {
  const dsl::Spec spec = dsl::parse_spec({"custom.toml", kCustomText});
  std::vector<int32_t> doc(700);
  for (size_t i = 0; i < doc.size(); ++i) doc[i] = i < 250 ? 0 : 1;
  custom_params params = custom_default_params();
  params.doc = {memory.copy(doc), {700}};
  params.table = {static_cast<float*>(memory.normal(ATTNC_F32, {1, 1, 2, 16}).data), {2, 16}};
  options.library = &custom_library;
  for (const int64_t rows : {2, 500}) {
    for (const int local : {0, 1}) {
      AttentionArgs args =
          make({.heads = 2, .kv_heads = 1, .q = rows, .kv = 700, .dim = 128, .value_dim = 64});
      params.local = local;
      ATTNC_SET_PARAMS(&args, &params);
      EXPECT_TRUE(matches_reference(args, spec)) << rows << " " << local;
    }
  }
}

TEST_P(OnGpu, DropoutDropsWhatTheReferenceDoes) {
  for (const int64_t rows : {1, 150}) {
    for (const double rate : {0.3, 0.99999, 1.0}) {
      AttentionArgs args =
          make({.batch = 2, .heads = 2, .kv_heads = 1, .q = rows, .kv = 520 / rows + 140});
      args.dropout = rate;
      args.dropout_seed = 0xFEDCBA9876543210;
      args.q_offsets = memory.copy<int32_t>({-3, 40});
      EXPECT_TRUE(matches_reference(args)) << rate;
    }
  }
}

// A tile that is computed would meet the NaN, and its repair would change the bits.
TEST_P(OnGpu, ADenseMaskSkipsTheTilesThatItHides) {
  for (const attnc_dtype stored : {ATTNC_BOOL, ATTNC_F16}) {
    for (const int64_t rows : {1, 70}) {
      AttentionArgs args = make({.heads = 2, .q = rows, .kv = 300});
      args.mask = memory.poisoned(stored, {1, 2, rows, 300});
      const auto hidden = [](int64_t head, int64_t key) { return key / 128 == head; };
      fill(args.mask, [&](int64_t, int64_t h, int64_t, int64_t j) {
        if (stored == ATTNC_BOOL) return hidden(h, j) ? 0.0 : 1.0;
        return hidden(h, j) ? -kInfinity : 0.0;
      });
      const GradientArgs g = make_gradients(memory, args);
      ASSERT_TRUE(matches_reference(args, g));
      const std::array expected = {values_of(args.out), values_of(g.d_q), values_of(g.d_k)};
      for (const int64_t h : {0, 1}) fill(slice(slice(args.v, 1, h, 1), 2, 128 * h, 128), kNaN);
      run(args, options);
      run(args, g, options);
      EXPECT_TRUE((std::array{values_of(args.out), values_of(g.d_q), values_of(g.d_k)}) ==
                  expected);
    }
  }
}

TEST_P(OnGpu, AMaskOfEachTypeAndAlignment) {
  for (const attnc_dtype stored : {ATTNC_BOOL, ATTNC_F16, ATTNC_BF16, ATTNC_F32}) {
    for (const auto& [first, pitch] : {std::pair{0, 142}, {1, 142}, {0, 141}}) {
      AttentionArgs args = make({.heads = 2, .kv_heads = 1, .q = 20, .kv = 139});
      args.mask = slice(memory.poisoned(stored, {1, 2, 20, pitch}), 3, first, 139);
      fill(args.mask, [&](int64_t, int64_t h, int64_t i, int64_t j) {
        const auto n = static_cast<double>((h + (3 * i) + (j * j)) % 7);
        return stored == ATTNC_BOOL || n > 0 ? std::ceil(n / 3) : -kInfinity;
      });
      EXPECT_TRUE(matches_reference(args)) << stored << " " << first << " " << pitch;
    }
  }
}

// On warp groups, the widest head takes these steps in halves of a panel.
TEST_P(OnGpu, AMaskAndSlopesOnTheWidestHead) {
  for (const int64_t keys : {90, 101}) {
    AttentionArgs args = make({.q = 33, .kv = keys, .dim = 256});
    args.mask = memory.normal(ATTNC_F32, {1, 1, 33, keys});
    args.alibi_slopes = memory.copy<float>({0.05});
    EXPECT_TRUE(matches_reference(args)) << keys;
  }
}

// Without a log-sum-exp, bf16 takes the hardware's tanh. Keys that are few do not average its
// error.
TEST_P(OnGpu, ASoftCapOfAnySize) {
  for (const float cap : {1e-30f, 0.5f, 8.0f, 50.0f, 400.0f, 1e30f}) {
    AttentionArgs args = make({.q = 40, .kv = 5});
    args.softcap = cap;
    EXPECT_TRUE(matches_reference(args)) << cap;
    args.lse = {};
    fill(args.out, kNaN);
    run(args, options);
    EXPECT_LE(reference::compare(args).output.relative(), bound(type)) << cap;
  }
}

// The sequences have from none to three tiles of rows, and from one part to many.
TEST_P(OnGpu, DecodeSplitsUnevenLengths) {
  AttentionArgs args = make({.heads = 4, .kv_heads = 2, .q = 24, .kv = 3000, .dim = 32});
  args.sequences = 5;
  args.q_starts = memory.copy<int32_t>({0, 0, 1, 21, 23, 24});
  args.causal = 1;
  for (const std::vector<int32_t>& starts : {std::vector{0, 900, 1000, 2200, 2200, 3000},
                                             {0, 0, 2900, 2950, 2990, 3000},
                                             {0, 0, 0, 0, 0, 0}}) {
    args.kv_starts = memory.copy(starts);
    EXPECT_TRUE(matches_reference(args)) << starts[2];
  }
  args = make({.batch = 3, .heads = 2, .kv_heads = 1, .q = 12, .kv = 1600, .dim = 32});
  args.kv_lengths = memory.copy<int32_t>({530, 20, 1600});
  args.mask = memory.normal(ATTNC_F32, {3, 1, 1, 1600});
  EXPECT_TRUE(matches_reference(args));
  args.has_window = 1;
  args.window_left = 600;
  EXPECT_TRUE(matches_reference(args));
}

ATTNC_ON(GpuBackward, "cuda", "cuda_f16", "cuda_bf16");

TEST_P(GpuBackward, LengthsAroundEveryTileEdge) {
  for (const auto& [dim, value_dim] :
       {std::pair{32, 32}, {64, 64}, {80, 80}, {96, 96}, {128, 128}, {192, 128}, {256, 256}}) {
    for (const int64_t n : {15, 17, 32, 63, 65}) {
      AttentionArgs args = make({.q = n, .dim = dim, .value_dim = value_dim});
      args.causal = 1;
      ASSERT_TRUE(matches_reference(args, make_gradients(memory, args)));
    }
  }
  const AttentionArgs widest = make({.q = 9, .dim = 576, .value_dim = 512});
  EXPECT_TRUE(matches_reference(widest, make_gradients(memory, widest)));
}

TEST_P(GpuBackward, ASpecsScoreAndItsParams) {
  const dsl::Spec spec = dsl::parse_spec({"custom.toml", kCustomText});
  std::vector<int32_t> doc(150);
  for (size_t i = 0; i < doc.size(); ++i) doc[i] = i < 70 ? 0 : 1;
  custom_params params = custom_default_params();
  params.doc = {memory.copy(doc), {150}};
  params.table = {static_cast<float*>(memory.normal(ATTNC_F32, {1, 1, 2, 16}).data), {2, 16}};
  params.cap = 2;
  options.library = &custom_library;
  AttentionArgs args =
      make({.heads = 2, .kv_heads = 1, .q = 100, .kv = 150, .dim = 128, .value_dim = 64});
  ATTNC_SET_PARAMS(&args, &params);
  args.softcap = 3;
  GradientArgs g = make_gradients(memory, args);
  const std::array<attnc_param_gradient, 2> wanted = {
      {{"table", memory.copy(std::vector<float>(32, NAN))}, {"cap", memory.copy<float>({NAN})}}};
  g.d_params = wanted.data();
  g.d_param_count = wanted.size();
  EXPECT_TRUE(matches_reference(args, g, spec));
}

TEST_P(GpuBackward, AMaskIsSummedOverTheAxesThatItShares) {
  for (const Shape mask : {Shape{1, 1, 40, 70}, {2, 1, 1, 70}, {1, 4, 40, 1}, {2, 4, 40, 70}}) {
    AttentionArgs args =
        make({.batch = 2, .heads = 4, .kv_heads = 2, .q = 40, .kv = 70, .dim = 32});
    args.mask = memory.normal(ATTNC_F32, mask);
    args.sinks = memory.copy<float>({0, 1, 2, -INFINITY});
    args.dropout = 0.2;
    const GradientArgs all = make_gradients(memory, args, Layout::padded);
    GradientArgs g;
    g.d_out = all.d_out;
    g.d_mask = all.d_mask;
    EXPECT_TRUE(matches_reference(args, g));
  }
}

// The host cannot read the lists without waiting, so a bad entry cannot be an error.
TEST_P(OnGpu, ABadEntryMakesItsSequenceNaN) {
  const auto check_second_is_nan = [&](const AttentionArgs& args) {
    fill(args.out, 0);
    run(args, options);
    EXPECT_THAT(values_of(slice(args.out, 0, 0, 1)), Each(testing::AllOf(Not(IsNan()), Not(0))));
    EXPECT_THAT(values_of(slice(args.out, 0, 1, 1)), Each(IsNan()));
    EXPECT_THAT(values_of(slice(args.lse, 0, 1, 1)), Each(IsNan()));
  };
  for (const int64_t rows : {1, 40}) {
    const AttentionArgs sound = make({.batch = 2, .q = rows, .kv = 512, .dim = 32});
    for (const int32_t bad : {-1, 513, INT32_MAX, INT32_MIN}) {
      AttentionArgs args = sound;
      args.kv_lengths = memory.copy<int32_t>({512, bad});
      check_second_is_nan(args);

      args.kv_lengths = memory.copy<int32_t>({600, 600});
      args.page_table = memory.copy<int32_t>({0, 1, 1, bad});
      args.pages_per_sequence = 2;
      check_second_is_nan(args);
    }
    AttentionArgs args = sound;
    args.q_offsets = memory.copy<int32_t>({0, INT32_MAX});
    check_second_is_nan(args);
  }
}

TEST_P(OnGpu, BadStartsMakeEveryRowNaN) {
  for (const std::vector<int32_t>& starts : {std::vector{0, 30, 20, 40},
                                             {0, 10, 20, 41},
                                             {-1, 10, 20, 40},
                                             {0, INT32_MAX, INT32_MIN, 40}}) {
    for (const bool of_queries : {false, true}) {
      AttentionArgs args = make({.q = 40, .dim = 32});
      args.sequences = 3;
      args.q_starts = args.kv_starts = memory.copy<int32_t>({0, 10, 20, 40});
      (of_queries ? args.q_starts : args.kv_starts) = memory.copy(starts);
      fill(args.out, 0);
      run(args, options);
      EXPECT_THAT(values_of(args.out), Each(IsNan()));
    }
  }
}

TEST_P(OnGpu, ABadSlopeOrSinkMakesItsHeadNaN) {
  for (const float bad : {NAN, INFINITY}) {
    for (const bool slope : {false, true}) {
      AttentionArgs args = make({.heads = 2, .q = 5, .dim = 32});
      (slope ? args.alibi_slopes : args.sinks) = memory.copy<float>({0.5, bad});
      run(args, options);
      EXPECT_THAT(values_of(slice(args.out, 1, 0, 1)), Each(Not(IsNan())));
      EXPECT_THAT(values_of(slice(args.out, 1, 1, 1)), Each(IsNan()));
    }
  }
}

ATTNC_ON(WithDriver, "cuda_f16", "cuda_90a_f16");

TEST_P(WithDriver, ASideStreamAndItsGraph) {
  using runtime::cuda::Entry;
  using runtime::cuda::Handle;
  // The keys are split and there is a list, so the call takes a workspace from the pool.
  AttentionArgs args = make({.q = 40, .kv = 600});
  auto* const length = memory.copy<int32_t>({590});
  args.kv_lengths = length;
  Entry<Handle*, unsigned>("cuStreamCreate")(&args.stream, 1);
  const auto expect_right = [&] {
    Entry<Handle>("cuStreamSynchronize")(args.stream);
    EXPECT_LE(reference::compare(args).output.relative(), bound(type)) << *length;
    fill(args.out, kNaN);
  };

  // The capture comes first, so that the pool is made during it.
  Handle graph = nullptr;
  Handle executable = nullptr;
  const Plan loaded(args, options);
  Entry<Handle, int>("cuStreamBeginCapture_v2")(args.stream, 0);
  check(attnc_attention(&args, &options));
  Entry<Handle, Handle*>("cuStreamEndCapture")(args.stream, &graph);
  EXPECT_THAT(values_of(args.out), Each(IsNan()));
  Entry<Handle*, Handle, unsigned long long>("cuGraphInstantiateWithFlags")(&executable, graph, 0);
  for (const int32_t each : {3, 600}) {
    *length = each;
    Entry<Handle, Handle>("cuGraphLaunch")(executable, args.stream);
    expect_right();
  }
  check(attnc_attention(&args, &options));
  expect_right();
  Entry<Handle>("cuGraphExecDestroy")(executable);
  Entry<Handle>("cuGraphDestroy")(graph);
  Entry<Handle>("cuStreamDestroy_v2")(args.stream);
}

// If the driver refused these, every other test would pass on the older kernel.
TEST_P(WithDriver, TmaAddressesTheUsualLayouts) {
  for (const Layout layout : {Layout::bhsd, Layout::bshd}) {
    for (const int64_t keys : {20, 300}) {
      AttentionArgs args = make({.batch = 2, .heads = 2, .q = 40, .kv = keys, .layout = layout});
      args.v.strides[1] = 0;
      const bool on_groups = std::string_view(options.target) == "sm_90a";
      EXPECT_TRUE(!on_groups ||
                  runtime::cuda::tensor_maps_of(runtime::Problem(args), {.columns = 128}));
      EXPECT_TRUE(matches_reference(args));
    }
  }
}

TEST_P(WithDriver, PtxStandsInForACubinThatDoesNotLoad) {
  attnc_library library = runtime::stock_library();
  std::vector targets(library.cuda_targets, library.cuda_targets + library.cuda_target_count);
  std::vector<std::vector<abi::cuda::HeadKernels>> heads;
  for (abi::cuda::TargetKernels& each : targets) {
    for (abi::cuda::HeadKernels& head :
         heads.emplace_back(each.heads, each.heads + library.head_count)) {
      for (abi::cuda::Kernel* kernel : {&head.prefill[abi::kF16], &head.groups[abi::kF16]}) {
        kernel->cubin = "This is no cubin.";
        ++kernel->hash;
      }
    }
    each.heads = heads.back().data();
  }
  library.cuda_targets = targets.data();
  options.library = &library;
  EXPECT_TRUE(matches_reference(make({.q = 70})));
}

ATTNC_ON(OnTensorCores, "cuda_bf16", "cuda_90a_bf16");

TEST_P(OnTensorCores, HugeValuesStayFiniteButAnOverflowingProductIsNaN) {
  const AttentionArgs args = make({.q = 50, .kv = 2100});
  fill(args.v, 3e38);
  EXPECT_TRUE(matches_reference(args));
  fill(args.q, 4e18);
  fill(args.k, 4e18);
  run(args, options);
  EXPECT_THAT(values_of(args.out), Each(IsNan()));
}

}  // namespace
}  // namespace attnc::test
