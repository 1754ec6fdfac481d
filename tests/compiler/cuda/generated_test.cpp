// Kernels that are generated on the spot, in the emulator.
#include "compiler/base/process.h"
#include "compiler/cuda/common/kernels.h"
#include "tests/emulator/stand_in.h"
#include "tests/support/random_masks.h"
#include "tests/support/tester.h"
#include "tools/measure/loaded_library.h"

namespace attnc::test {
namespace {

using compiler::Stage;
using compiler::cuda::TileSchedule;

constexpr abi::Target kTarget = abi::Target::sm_80;

TEST(CudaInstructions, ReachBothBackEnds) {
  namespace cuda = compiler::cuda;
  const cuda::Symbol symbol = {"test",
                               {"sm_86", "cuda_capability_86", "+ptx80", cuda::Family::sm80}};
  const dsl::Spec spec = dsl::parse_spec({"test", "name = 'test'\nhead_dim = 16"});
  const auto tiled = [&] {
    return cuda::tile_attention(symbol, spec, spec.heads[0], dsl::DType::f16,
                                TileSchedule{16, 16, 1, 1}, false)
        .ptx;
  };
  EXPECT_THAT(compiler::Child(tiled).wait(), testing::HasSubstr(".version 8.0\n.target sm_86\n"));
  EXPECT_THAT(compiler::Child([&] { return cuda::merge(symbol).ptx; }).wait(),
              testing::HasSubstr(".target sm_86\n"));
}

ATTNC_ON(GeneratedForCuda, "cuda_f16");

// Between them: every count of stages and of warps, and tiles that no count of threads divides.
TEST_P(GeneratedForCuda, OtherSchedulesGiveTheSameAnswers) {
  const dsl::Spec spec =
      dsl::parse_spec({"test", "name = 'test'\nhead_dim = [16, 112, 128]\ndtype = 'f16'"});
  const auto prefill = [&](int head) {
    return compiler::KernelId{kTarget, Stage::prefill, spec.heads[head]};
  };
  const auto decode = [&](int head) {
    return compiler::KernelId{kTarget, Stage::decode, spec.heads[head], dsl::DType::f16};
  };
  const tools::LoadedLibrary library(spec, {.cuda_targets = {kTarget},
                                            .tuned = {{prefill(0), TileSchedule{256, 16, 8, 1}},
                                                      {prefill(1), TileSchedule{48, 48, 3, 3}},
                                                      {prefill(2), TileSchedule{64, 128, 4, 2}},
                                                      {decode(0), TileSchedule{16, 128, 1, 1}},
                                                      {decode(1), TileSchedule{32, 16, 2, 2}},
                                                      {decode(2), TileSchedule{16, 16, 1, 4}}},
                                            .cubins = false});
  options.library = &library.table();
  for (const int64_t dim : {16, 112, 128}) {
    for (const int64_t rows : {3, 270}) {
      for (const int64_t keys : {1, 47, 600}) {
        AttentionArgs args = make_args(memory, {.q = rows, .kv = keys, .dim = dim, .type = type});
        args.causal = 1;
        EXPECT_TRUE(matches_reference(args));
        EXPECT_THAT(Plan(args, options).describe(),
                    testing::HasSubstr("tuned prefill schedule, tuned decode"));
      }
    }
  }

  gpu.emplace(2);  // It has 99 KB of shared memory, and the schedule of d = 128 needs 144.
  const AttentionArgs args = make_args(memory, {.q = 70, .dim = 128, .type = type});
  EXPECT_TRUE(matches_reference(args));
  EXPECT_THAT(Plan(args, options).describe(), testing::HasSubstr("default prefill schedule"));
}

ATTNC_ON(GeneratedForWarpGroups, "cuda_90a_f16");

// Between them: every count of groups, odd counts of stages and keys, and each pass on and off. The
// mask skips blocks, before the first that counts and between others.
TEST_P(GeneratedForWarpGroups, OtherSchedulesGiveTheSameAnswers) {
  using compiler::cuda::GroupSchedule;
  const dsl::Spec spec = dsl::parse_spec(
      {"test",
       "name = 'test'\nhead_dim = 64\ndtype = 'f16'\nmask = 'k >= 100 && k < 230 || k >= 400'"});
  for (const GroupSchedule schedule :
       {GroupSchedule{1, 48, 1, 1, 1}, {2, 176, 2, 0, 0}, {3, 64, 3, 0, 1}, {3, 32, 4, 1, 1}}) {
    const tools::LoadedLibrary library(
        spec, {.cuda_targets = {abi::Target::sm_90a},
               .tuned = {{{abi::Target::sm_90a, Stage::prefill, spec.heads[0]}, schedule}},
               .cubins = false});
    options.library = &library.table();
    AttentionArgs args = make({.batch = 2, .q = 200, .kv = 500});
    args.kv_lengths = memory.copy<int32_t>({500, 441});
    fill(slice(slice(args.v, 0, 1, 1), 2, 441, 59), kNaN);
    EXPECT_TRUE(matches_reference(args, spec)) << schedule.keys;
    EXPECT_THAT(Plan(args, options).describe(),
                testing::HasSubstr("tuned schedule on warp groups"));
  }
}

TEST_P(GeneratedForCuda, BlocksThatASpecsMaskHidesCostNoProducts) {
  const tools::LoadedLibrary library(
      dsl::parse_spec({"test",
                       "name = 'test'\nhead_dim = 16\ndtype = 'f16'\nmask = 'k <= q && q - k < "
                       "span'\n[params]\nspan = 0"}),
      {.cuda_targets = {kTarget}, .cubins = false});
  options.library = &library.table();
  const auto products = [&](int32_t span) {
    AttentionArgs args = make_args(memory, {.q = 1024, .dim = 16, .type = type});
    ATTNC_SET_PARAMS(&args, &span);
    stand_in::controls().counters = {};
    EXPECT_TRUE(matches_reference(args, library.spec()));
    return static_cast<double>(stand_in::controls().counters.products);
  };
  EXPECT_LE(products(64) / products(1024), 1.0 / 3);
}

/// For both paths at d = 16. The tiles are small, so that the expression is compiled few times.
tools::LoadedLibrary compile(const std::string& text) {
  const dsl::Spec spec =
      dsl::parse_spec({"test", "name = 'test'\nhead_dim = 16\ndtype = ['f32', 'f16']\n" + text});
  compiler::GenerateOptions options = {.cuda_targets = {kTarget}, .cubins = false};
  for (const compiler::KernelId& kernel : compiler::kernels_of(spec, kTarget))
    options.tuned[kernel] = TileSchedule{32, 16, 2, 2};
  return tools::LoadedLibrary(spec, options);
}

TEST_P(GeneratedForCuda, RandomMasksMatchTheReference) {
  for (uint32_t seed = 0; seed < 3; ++seed) {
    memory = Memory(seed);
    const auto [masks, spec] = RandomMasks(memory, false);
    const tools::LoadedLibrary library = compile(spec);
    options.library = &library.table();
    runtime::ParamBlock params = RandomMasks::params_for(library.table(), memory);
    for (const attnc_dtype stored : {ATTNC_F32, ATTNC_F16}) {
      AttentionArgs args = make_args(memory, {.batch = 2,
                                              .heads = 2,
                                              .kv_heads = 1,
                                              .q = 70,
                                              .kv = RandomMasks::kLength,
                                              .dim = 16,
                                              .type = stored});
      args.q_offsets = memory.copy<int32_t>({-30, 110});
      params.attach(args);
      for (int32_t which = 0; which < RandomMasks::kCount; ++which) {
        params.set(*params.find("which"), which);
        EXPECT_TRUE(matches_reference(args, library.spec())) << masks[which];
      }
    }
  }
}

TEST_P(GeneratedForCuda, EveryFunctionOfAScore) {
  // Half of the scores are negative, which makes NaN of a root or a logarithm.
  const tools::LoadedLibrary library = compile(
      "score = 'f == 0 ? exp(s) : f == 1 ? exp2(s) : f == 2 ? log(abs(s) + 1) : f == 3 ? tanh(s) : "
      "f == 4 ? min(sqrt(k > 1 && q == 5 ? s : abs(s)), 1) : f == 5 ? max(0, log(q < 9 ? s : 2)) : "
      "f == 6 ? floor(k / 3.0) / (h + 9) : tanh(s / (k - k))'\n[params]\nf = 0");
  options.library = &library.table();
  for (const attnc_dtype stored : {ATTNC_F32, ATTNC_F16}) {
    AttentionArgs args = make_args(memory, {.q = 40, .dim = 16, .type = stored});
    args.causal = 1;
    for (int32_t f = 0; f < 8; ++f) {
      ATTNC_SET_PARAMS(&args, &f);
      EXPECT_TRUE(matches_reference(args, library.spec())) << f;
    }
  }
}

TEST_P(GeneratedForCuda, WavesPowersAndArraysOfFourDimensions) {
  const tools::LoadedLibrary library = compile(
      "score = 'row == 3 ? -inf : sin(s) + cos(k * 1000) + pow(sigmoid(s), 1.5) + log2(q_length) + "
      "x[b][h][row % size(x, 2)][k & 3]'\nminus_inf_hides = true\n[params]\nx = 'f32[][][][]'");
  options.library = &library.table();
  const attnc_f32_array4 x = {static_cast<float*>(memory.normal(ATTNC_F32, {2, 2, 3, 4}).data),
                              {2, 2, 3, 4}};
  for (const attnc_dtype stored : {ATTNC_F32, ATTNC_F16}) {
    AttentionArgs args =
        make_args(memory, {.batch = 2, .heads = 2, .q = 20, .kv = 40, .dim = 16, .type = stored});
    ATTNC_SET_PARAMS(&args, &x);
    EXPECT_TRUE(matches_reference(args, library.spec()));
  }
}

}  // namespace
}  // namespace attnc::test
