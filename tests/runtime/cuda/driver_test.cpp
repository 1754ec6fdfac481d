// How the runtime uses the driver, as the stand-in sees it.
#include <cmath>
#include <regex>
#include <thread>

#include "runtime/call/library.h"
#include "runtime/cuda/device.h"
#include "tests/emulator/stand_in.h"
#include "tests/support/tester.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;
using testing::Not;

/// Its numbers are ordinals of stand_in::kGpus.
enum Ordinal : uint8_t { kSm80, kSm90, kSm86, kSm75 };

class Cuda : public OnTarget {
 protected:
  void SetUp() override {
    options.target = "cuda";
    type = ATTNC_F16;
    gpu.emplace(kSm80);
    driver = {};
  }

  std::vector<std::string> kernels_run_by(const AttentionArgs& args) {
    driver.launches.clear();
    EXPECT_TRUE(matches_reference(args));
    std::vector<std::string> names;
    names.reserve(driver.launches.size());
    for (const auto& launch : driver.launches) names.push_back(launch.kernel);
    return names;
  }

  /// A split decode with a list, so that all three kernels run.
  AttentionArgs long_decode() {
    AttentionArgs args = make({.kv = 900});
    args.kv_lengths = memory.copy<int32_t>({800});
    return args;
  }

  stand_in::Controls& driver = stand_in::controls();
};

/// The stock library, with the PTX of a target's f16 prefill kernel for d = 64 edited.
struct Planted {
  Planted(const std::string& pattern, const std::string& replacement, bool on_groups = false)
      : library(runtime::stock_library()),
        target(library.cuda_targets[on_groups ? library.cuda_target_count - 1 : 0]),
        heads(target.heads, target.heads + library.head_count) {
    abi::cuda::HeadKernels& head =
        heads[runtime::choose_head(library, {ATTNC_F16, ATTNC_F16, 64, 64})];
    abi::cuda::Kernel& kernel = (on_groups ? head.groups : head.prefill)[abi::kF16];
    ptx = std::regex_replace(kernel.ptx, std::regex(pattern), replacement);
    EXPECT_TRUE(ptx != kernel.ptx || pattern == replacement) << "nothing matches " << pattern;
    static uint64_t copies = 0;
    kernel.hash = ++copies;
    kernel.ptx = ptx.c_str();
    target.heads = heads.data();
    library.cuda_targets = &target;
    library.cuda_target_count = 1;
  }

  attnc_library library;
  abi::cuda::TargetKernels target;
  std::vector<abi::cuda::HeadKernels> heads;
  std::string ptx;
};

TEST_F(Cuda, PlantedRacesAreCaught) {
  const AttentionArgs args = make({.q = 128, .kv = 300});
  const auto error_with = [&](const std::string& pattern, const std::string& replacement) {
    const Planted planted(pattern, replacement);
    options.library = &planted.library;
    return attnc_attention(&args, &options) == ATTNC_OK ? "" : std::string(attnc_last_error());
  };
  EXPECT_EQ(error_with("ret;", "ret;"), "");
  EXPECT_THAT(error_with(R"(bar\.sync\s+0;)", ""), HasSubstr("no barrier"));
  EXPECT_THAT(error_with(R"(wait_group\s+0;)", "wait_group 1;"), HasSubstr("in flight"));
  // The barrier comes too early to say that the other threads' copies have arrived.
  EXPECT_THAT(error_with(R"((cp\.async\.wait_group\s+0;)\s+(bar\.sync\s+0;))", "$2 $1"),
              HasSubstr("in flight"));
}

TEST_F(Cuda, PlantedFaultsOnWarpGroupsAreCaught) {
  gpu.emplace(kSm90);
  options.target = "sm_90a";
  const AttentionArgs args = make({.q = 128, .kv = 500});
  const auto error_with = [&](const std::string& pattern, const std::string& replacement) {
    const Planted planted(pattern, replacement, true);
    options.library = &planted.library;
    if (attnc_attention(&args, &options) != ATTNC_OK) return std::string(attnc_last_error());
    return std::string(reference::compare(args).output.relative() <= bound(type) ? "" : "wrong");
  };
  EXPECT_EQ(error_with("ret;", "ret;"), "");
  EXPECT_EQ(error_with(R"((add\.s64 left, \S+) 2;)", "$1 4;"), "wrong");
  EXPECT_THAT(error_with("aligned 1;", "aligned 2;"), HasSubstr("in flight"));
  EXPECT_THAT(error_with("wgmma.fence.sync.aligned;", ""), HasSubstr("no wgmma.fence"));
  EXPECT_THAT(error_with("fence.proxy.async.shared::cta;", ""), HasSubstr("no proxy fence"));
  EXPECT_THAT(error_with(R"((done, \S+) \S+;)", "$1 0;"), HasSubstr("deadlock"));
}

TEST_F(Cuda, WarpGroupsAreAskedForByNameAndLeaveWhatTmaCannotAddress) {
  using testing::ElementsAre;
  AttentionArgs args = make({.heads = 2, .q = 70, .layout = Layout::bshd});
  options.target = "sm_90a";
  EXPECT_THAT(error_of(attnc_attention(&args, &options), ATTNC_UNSUPPORTED),
              HasSubstr("capability 8.0"));
  gpu.emplace(kSm90);
  EXPECT_THAT(kernels_run_by(args), ElementsAre(HasSubstr("groups_d64v64_f16")));
  EXPECT_EQ(driver.counters.boxes, 4);
  EXPECT_THAT(kernels_run_by(make({.kv = 70})), ElementsAre(HasSubstr("f16_r16")));
  EXPECT_THAT(kernels_run_by(make({.q = 70, .dim = 96})), ElementsAre(HasSubstr("tile_d96")));
  EXPECT_THAT(kernels_run_by(make({.heads = 2, .q = 70, .layout = Layout::reversed})),
              ElementsAre(HasSubstr("tile_d64")));
  options.target = "cuda";
  EXPECT_THAT(kernels_run_by(args), ElementsAre(HasSubstr("tile_d64")));
}

TEST_F(Cuda, EachProblemGetsItsKernels) {
  using testing::ElementsAre;
  EXPECT_THAT(kernels_run_by(make({.q = 100})), ElementsAre(HasSubstr("tile_d64v64_f16")));
  EXPECT_THAT(kernels_run_by(long_decode()),
              ElementsAre(HasSubstr("resolve"), HasSubstr("f16_r16"), HasSubstr("merge")));
  EXPECT_THAT(kernels_run_by(make({.q = 9, .layout = Layout::padded})),
              ElementsAre(HasSubstr("plain_d64")));
  EXPECT_THAT(kernels_run_by(make({.q = 9, .dim = 72})), ElementsAre(HasSubstr("plain_any")));
  EXPECT_THAT(kernels_run_by(make_args(memory, {.q = 9})), ElementsAre(HasSubstr("plain_d64")));
}

// A block of decode takes 52 KB at this dimension.
TEST_F(Cuda, KeysAreSplitAmongAsManyBlocksAsFit) {
  const AttentionArgs args = make({.kv = 9000, .dim = 128});
  for (const auto& [ordinal, each] : {std::pair{kSm80, 3}, {kSm90, 4}, {kSm86, 1}}) {
    gpu.emplace(ordinal);
    ASSERT_EQ(kernels_run_by(args).size(), 2);
    EXPECT_EQ(driver.launches[0].blocks, each * stand_in::kGpus.at(ordinal).multiprocessors);
  }
}

TEST_F(Cuda, DecodeBalancesEachReplayByItsLengths) {
  constexpr int64_t kBatch = 128;
  AttentionArgs args = make({.kv = 32768});
  const AttentionArgs queries = make({.batch = kBatch, .kv = 1});
  args.q = queries.q, args.out = queries.out, args.lse = queries.lse;
  for (attnc_tensor* shared : {&args.k, &args.v}) shared->shape[0] = kBatch, shared->strides[0] = 0;
  auto* const lengths = memory.copy(std::vector<int32_t>(kBatch, 128));
  args.kv_lengths = lengths;
  args.stream = &args;
  const Plan loaded(args, options);
  driver = {.capturing = true};
  check(attnc_attention(&args, &options));
  driver.capturing = false;

  for (const int longest : {0, 77, 127}) {
    std::fill_n(lengths, kBatch, 128);
    lengths[longest] = 32768;
    driver.counters = {};
    for (const auto& node : driver.graph) node();
    EXPECT_LE(reference::compare(args).output.relative(), bound(type));
    // The mean counts the blocks that have no work too.
    EXPECT_LE(driver.counters.most_copied, 4 * driver.counters.copied / driver.launches[1].blocks);
  }
}

TEST_F(Cuda, TwoBlocksOfPrefillFitEveryGpuUpToDimension128) {
  const attnc_library& library = runtime::stock_library();
  for (const Ordinal ordinal : {kSm80, kSm90, kSm86}) {
    gpu.emplace(ordinal);
    const runtime::cuda::Device device(options);
    for (const int64_t dim : {32, 64, 80, 96, 128}) {
      const abi::cuda::HeadKernels& head =
          device.kernels().heads[runtime::choose_head(library, {ATTNC_F16, ATTNC_F16, dim, dim})];
      const runtime::cuda::Function prefill = device.load(head.prefill[abi::kF16]);
      EXPECT_GE(prefill.resident_blocks, 2 * device.gpu().multiprocessors) << dim;
      EXPECT_EQ(prefill.kernel->rows, ordinal == kSm86 && dim == 128 ? 64 : 128) << dim;
    }
  }
  for (const attnc_dtype stored : {ATTNC_F16, ATTNC_BF16}) {
    AttentionArgs args = make({.heads = 2, .kv_heads = 1, .q = 70, .dim = 128, .type = stored});
    args.causal = 1;
    EXPECT_TRUE(matches_reference(args));
  }
}

// These count PTX's instructions for each score, which are near to the machine's.
TEST_F(Cuda, ASoftCapAndADenseMaskAreCheap) {
  const auto cost = [&](const AttentionArgs& args) {
    driver.counters = {};
    run(args, options);
    return static_cast<double>(driver.counters.instructions) * emulator::kLanes / (128 * 256);
  };
  AttentionArgs args = make({.q = 128, .kv = 256, .dim = 128, .type = ATTNC_BF16});
  const double plain = cost(args);
  args.softcap = 30;
  EXPECT_LE(cost(args) - plain, 13);
  args.lse = {};
  EXPECT_LE(cost(args) - plain, 4);

  // The cost of scanning the mask does not depend on its layout.
  args.mask = slice(memory.normal(ATTNC_BF16, {1, 1, 128, 258}), 3, 0, 256);
  const double in_pairs = cost(args);
  args.mask = slice(memory.normal(ATTNC_BF16, {1, 1, 128, 257}), 3, 0, 256);
  EXPECT_GE(cost(args) - in_pairs, 1);
}

TEST_F(Cuda, TensorCoreKernelsHaveNoBankConflicts) {
  for (const int64_t dim : {32, 64, 80, 96, 128, 256}) {
    for (const int64_t rows : {1, 70}) {
      driver.counters = {};
      run(make({.q = rows, .kv = 70, .dim = dim}), options);
      EXPECT_GT(driver.counters.products, 0) << dim;
      EXPECT_EQ(driver.counters.bank_conflicts, 0) << dim;
    }
  }
}

TEST_F(Cuda, HiddenBlocksCostNoProducts) {
  AttentionArgs args = make({.q = 1024, .dim = 32});
  const auto products = [&] {
    driver.counters = {};
    run(args, options);
    return static_cast<double>(driver.counters.products);
  };
  const double full = products();
  args.causal = 1;
  EXPECT_LE(products() / full, 0.57);
  args.has_window = 1;
  args.window_left = 64;
  EXPECT_LE(products() / full, 0.19);
}

TEST_F(Cuda, ARunOnlyEnqueuesOnTheCallersStream) {
  AttentionArgs args = long_decode();
  args.stream = &args;
  const Plan plan(args, options);
  const size_t size = attnc_plan_workspace_size(plan.get());
  std::vector<std::byte> workspace(size);  // Unknown to the driver, as a graph's own memory is.
  driver = {.capturing = true};
  check(attnc_plan_run(plan.get(), &args, workspace.data(), size));
  driver.capturing = false;
  EXPECT_THAT(driver.launches, Each(testing::Field(&stand_in::Launch::stream, args.stream)));
  EXPECT_FALSE(driver.calls.contains("cuMemAllocFromPoolAsync"));
  EXPECT_THAT(values_of(args.out), Each(IsNan()));

  // The graph follows a length that changes between replays.
  for (const int32_t length : {800, 3, 900}) {
    *const_cast<int32_t*>(args.kv_lengths) = length;
    for (const auto& node : driver.graph) node();
    EXPECT_LE(reference::compare(args).output.relative(), reference::tolerance(type)) << length;
  }
}

TEST_F(Cuda, DropoutIsNotCapturedSinceEachReplayWouldHaveOneSeed) {
  AttentionArgs args = make({});
  args.stream = &args;
  args.dropout = 0.5;
  const GradientArgs gradients = make_gradients(memory, args);
  ASSERT_TRUE(matches_reference(args, gradients));  // Kernels cannot be loaded during a capture.
  driver = {.capturing = true};
  EXPECT_EQ(attnc_attention(&args, &options), ATTNC_UNSUPPORTED);
  EXPECT_THAT(attnc_last_error(), HasSubstr("dropout cannot be captured"));
  EXPECT_EQ(attnc_attention_backward(&args, &gradients, &options), ATTNC_UNSUPPORTED);
  EXPECT_THAT(driver.graph, testing::IsEmpty());
  driver.capturing = false;
  EXPECT_TRUE(matches_reference(args));
}

TEST_F(Cuda, GradientsRunOnTensorCoresAndDoNotDependOnTheOrderOfBlocks) {
  AttentionArgs args = make({.batch = 3, .heads = 2, .kv_heads = 1, .q = 40, .kv = 70});
  args.mask = memory.normal(ATTNC_F32, {1, 1, 1, 70});
  const GradientArgs g = make_gradients(memory, args);
  const auto all = [&] {
    return std::array{values_of(g.d_q), values_of(g.d_k), values_of(g.d_mask)};
  };
  ASSERT_TRUE(matches_reference(args, g));
  for (const char* kernel : {"d_rows_tile", "d_queries_tile", "d_keys_tile"}) {
    EXPECT_THAT(driver.launches,
                testing::Contains(testing::Field(&stand_in::Launch::kernel, HasSubstr(kernel))));
  }
  const auto expected = all();
  driver.reverses_blocks = true;
  check(attnc_attention_backward(&args, &g, &options));
  EXPECT_TRUE(all() == expected);
}

TEST_F(Cuda, ModulesAreLoadedOnceForEachContext) {
  const AttentionArgs args = make({.q = 40});
  const Plan first(args, options);
  EXPECT_THAT(first.describe(), HasSubstr("sm_80"));
  driver.calls.clear();
  EXPECT_TRUE(matches_reference(args));
  EXPECT_FALSE(driver.calls.contains("cuModuleLoadData"));

  gpu.emplace(kSm90);
  EXPECT_TRUE(matches_reference(args));
  EXPECT_TRUE(matches_reference(long_decode()));
  EXPECT_TRUE(matches_reference(make_args(memory, {.q = 40})));
  EXPECT_THAT(Plan(args, options).describe(), HasSubstr("sm_90"));
  EXPECT_THAT(error_of(attnc_plan_run(first.get(), &args, nullptr, 0)),
              HasSubstr("another CUDA context"));
}

TEST_F(Cuda, EveryDefaultFitsTheSmallestGpu) {
  gpu.emplace(kSm86);
  for (const int64_t dim : {32, 64, 80, 96, 128, 256, 576})
    EXPECT_TRUE(matches_reference(make({.q = 33, .dim = dim})));
}

TEST_F(Cuda, EveryDriverFailureIsReportedAndLeaksNothing) {
  const AttentionArgs args = long_decode();
  const auto attempt = [&](const std::string& failing) {
    const Planted fresh("ret;", "ret;");
    options.library = &fresh.library;
    driver = {.failing = failing};
    return attnc_attention(&args, &options);
  };
  ASSERT_EQ(attempt(""), ATTNC_OK);
  ASSERT_EQ(attempt(""), ATTNC_OK);  // Only the first call makes the pool.
  const std::map<std::string, int> calls = driver.calls;
  EXPECT_GE(calls.size(), 10);
  for (const auto& [name, count] : calls) {
    EXPECT_THAT(error_of(attempt(name), ATTNC_OUT_OF_MEMORY), HasSubstr(name + " failed"));
    EXPECT_EQ(driver.live_allocations, name == "cuMemFreeAsync" ? 1 : 0) << name;
  }
  driver = {};
}

TEST_F(Cuda, ThePoolKeepsItsMemory) {
  gpu.emplace(kSm86);  // No other test makes its pool.
  const AttentionArgs args = long_decode();
  for (const std::string failing : {"cuMemPoolCreate", "cuMemPoolSetAttribute"}) {
    driver.failing = failing;
    EXPECT_THAT(error_of(attnc_attention(&args, &options), ATTNC_OUT_OF_MEMORY),
                HasSubstr(failing));
  }
  driver.failing.clear();
  check(attnc_attention(&args, &options));
  EXPECT_GE(driver.release_threshold, 1 << 20);
}

TEST_F(Cuda, WhatCannotRunIsRefusedByName) {
  AttentionArgs args = make({.q = 4});
  const auto refusal = [](attnc_status status) { return error_of(status, ATTNC_UNSUPPORTED); };
  WeightsArgs wanted;
  wanted.weights = memory.poisoned(ATTNC_F32, {1, 1, 4, 4});
  EXPECT_THAT(refusal(attnc_attention_weights(&args, &wanted, &options)), HasSubstr("CUDA"));

  LayerConfig config;
  config.heads = 1;
  config.qkv_weight = attnc_dense(memory.bytes(192), ATTNC_F32, 12, 4);
  config.proj_weight = attnc_dense(memory.bytes(64), ATTNC_F32, 4, 4);
  const auto throws = [](const char* text) {
    return testing::ThrowsMessage<std::exception>(HasSubstr(text));
  };
  const Layer self(config, options);
  EXPECT_THAT([&] { Cache(self, 1, 8).saved_size(); },
              throws("copying a cache is not offered on CUDA"));
  Cache cache(self, 0, 8);
  LayerArgs on_cpu;
  on_cpu.cache = cache.get();
  EXPECT_THAT([&] { Layer(config).run(on_cpu); }, throws("only one of the layer and its cache"));
  config.kv_down_weight = config.proj_weight;
  EXPECT_THAT([&] { Layer(config, options); }, throws("a latent layer is not offered on CUDA"));
  const StatisticsArgs statistics;
  EXPECT_THAT(refusal(attnc_attention_statistics(&args, &statistics, &options)), HasSubstr("CUDA"));

  options.target = "sm_90";
  EXPECT_THAT(refusal(attnc_attention(&args, &options)), HasSubstr("capability 8.0"));
  options.target = "cuda";
  gpu.emplace(kSm75);
  EXPECT_THAT(refusal(attnc_attention(&args, &options)), HasSubstr("capability 7.5"));
}

TEST_F(Cuda, HostPointersAndMissingContextsAreErrors) {
  AttentionArgs args = make({.q = 4});
  std::thread([&] {
    EXPECT_THAT(error_of(attnc_attention(&args, &options)), HasSubstr("no current CUDA context"));
  }).join();
  const int32_t length = 2;
  args.kv_lengths = &length;
  EXPECT_THAT(error_of(attnc_attention(&args, &options)),
              HasSubstr("kv_lengths is not in this GPU's memory"));
  args.kv_lengths = nullptr;
  driver.mapping_offset = 4096;
  EXPECT_THAT(error_of(attnc_attention(&args, &options)), HasSubstr("at another address"));
  driver.mapping_offset = 0;
  EXPECT_THAT(driver.launches, testing::IsEmpty());
}

}  // namespace
}  // namespace attnc::test
