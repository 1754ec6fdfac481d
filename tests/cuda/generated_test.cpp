// Kernels that are generated on the spot, in the emulator.
#include <fmt/core.h>

#include "tests/emulator/stand_in.h"
#include "tests/support/tester.h"
#include "tools/measure/loaded_library.h"

namespace attnc::test {
namespace {

using compiler::Stage;
using compiler::cuda::TileSchedule;

constexpr abi::Target kTarget = abi::Target::sm_80;

ATTNC_ON(CudaSchedules, "cuda_f16");

// Between them: every count of stages and of warps, and tiles that no count of threads divides.
TEST_P(CudaSchedules, OtherSchedulesGiveTheSameAnswers) {
  const dsl::Spec spec =
      dsl::parse_spec({"test", "name = 'test'\nhead_dim = [16, 112, 128]\ndtype = 'f16'"});
  const auto prefill = [&](int head) {
    return compiler::KernelId{kTarget, Stage::prefill, spec.heads[head]};
  };
  const auto decode = [&](int head) {
    return compiler::KernelId{kTarget, Stage::decode, spec.heads[head], dsl::DType::f16};
  };
  const tools::LoadedLibrary library(spec, {.cuda_targets = {kTarget},
                                            .tuned = {{prefill(0), TileSchedule{256, 16, 8, 4}},
                                                      {prefill(1), TileSchedule{48, 48, 3, 3}},
                                                      {prefill(2), TileSchedule{64, 128, 4, 1}},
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
}

TEST_P(CudaSchedules, BlocksThatASpecsMaskHidesCostNoProducts) {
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

}  // namespace
}  // namespace attnc::test
