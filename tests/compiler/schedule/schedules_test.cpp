// A schedule changes the speed, and never the meaning.
#include "compiler/emit/library.h"
#include "compiler/schedule/space.h"
#include "tests/support/tester.h"
#include "tools/measure/workload.h"

namespace attnc::test {
namespace {

ATTNC_ON(Schedules, ATTNC_CPUS, ATTNC_NARROW);

/// Any sound schedule, as a tuning file may hold, and not only one that the tuner would try.
compiler::Schedule random_schedule(Memory& memory, const compiler::KernelId& kernel) {
  for (;;) {
    compiler::Schedule schedule = compiler::default_schedule(kernel);
    for (const compiler::Knob& knob : compiler::knobs_of(schedule)) {
      const int most = knob.most <= 16 ? std::min(knob.most, 7) : 100;
      *knob.value = static_cast<int>(memory.pick(knob.least, most));
    }
    if (!compiler::fault_of(kernel, schedule)) return schedule;
  }
}

void check_shape(const tools::LoadedLibrary& library, const std::string& shape) {
  const tools::ParamValues params(library.table(), {});
  tools::Workload::make(tools::parse_shape(shape), params)->check(library, 2);
}

TEST_P(Schedules, RandomOnesMatchTheReference) {
  dsl::Spec spec = dsl::parse_spec(
      {"test", "name = 'test'\nhead_dim = 44\ncache_dtype = 'i8'\nbackward = true"});
  spec.arithmetics = {arithmetic};
  const std::string in = ",arithmetic=" + std::string(name_of(arithmetic));
  for (int round = 0; round < (is_narrow() ? 1 : 3); ++round) {
    compiler::GenerateOptions generate = generating();
    std::string trace;
    for (const compiler::KernelId& kernel : compiler::kernels_of(spec, generate.targets[0].id)) {
      trace += kernel.text() + ": " +
               compiler::text_of(generate.tuned[kernel] = random_schedule(memory, kernel)) + "\n";
    }
    SCOPED_TRACE(trace);
    const tools::LoadedLibrary library(spec, generate);
    options.library = &library.table();
    for (const int64_t rows : {1, 3, 15, 131}) {
      AttentionArgs args = make_args(
          memory, {.q = rows, .kv = 211, .dim = 44, .cache = memory.pick({ATTNC_F32, ATTNC_I8})});
      args.causal = round % 2;
      EXPECT_TRUE(matches_reference(args));
      EXPECT_THAT(Plan(args, options).describe(),
                  testing::HasSubstr("tuned prefill schedule, tuned decode"));
    }
    check_shape(library, "q=107,k=283,d=44,causal,backward" + in);
    check_shape(library, "h=3,q=23,d=44,model=131" + in);
  }
}

TEST_P(Schedules, RandomOnesOfDecodeOnBlocksMatchTheReference) {
  dsl::Spec spec =
      dsl::parse_spec({"test", "name = 'test'\nhead_dim = 96\ncache_dtype = ['bf16', 'q4_0']"});
  spec.arithmetics = {arithmetic};
  compiler::GenerateOptions generate = generating();
  for (const compiler::KernelId& kernel : compiler::kernels_of(spec, generate.targets[0].id)) {
    if (kernel.stage == compiler::Stage::decode)
      generate.tuned[kernel] = random_schedule(memory, kernel);
  }
  const tools::LoadedLibrary library(spec, generate);
  options.library = &library.table();
  for (const int64_t rows : {1, 7, 16}) {
    for (const attnc_dtype cache : {ATTNC_BF16, ATTNC_Q4_0})
      EXPECT_TRUE(
          matches_reference(make_args(memory, {.q = rows, .kv = 411, .dim = 96, .cache = cache})));
  }
}

// An object is reused by its recipe, and a wrong one would read past the prefetch table.
TEST(Units, OfDecodeVaryWithItsStreams) {
  const dsl::Spec spec = dsl::parse_spec({"test", "name = 'test'\nhead_dim = 64"});
  const compiler::KernelId kernel = {abi::Target::avx2, compiler::Stage::decode, {64, 64}};
  compiler::GenerateOptions options = {.targets = {compiler::target_of(kernel.target)}};
  const compiler::Library standard = compiler::plan_library(spec, options);
  options.tuned[kernel] = compiler::with_knobs(compiler::default_schedule(kernel), "streams=2");
  const compiler::Library changed = compiler::plan_library(spec, options);
  ASSERT_EQ(changed.units.size(), standard.units.size());
  for (size_t i = 0; i < changed.units.size(); ++i) {
    const compiler::Unit& unit = changed.units[i];
    EXPECT_EQ(unit.recipe != standard.units[i].recipe, unit.name.starts_with("test_avx2_decode_"))
        << unit.name;
  }
}

TEST(WideSchedules, MatchTheReferenceInNarrowerInstructions) {
  if (!abi::can_run(abi::Target::avx2)) GTEST_SKIP() << "this CPU cannot run avx2";
  const dsl::Spec spec = dsl::parse_spec(
      {"test", "name = 'test'\nhead_dim = [64, 72]\ncache_dtype = 'bf16'\nbackward = true"});
  const tools::LoadedLibrary library(spec, {.targets = {compiler::target_of(abi::Target::avx512)},
                                            .compile_as = abi::Target::avx2});
  for (const std::string dim : {",d=64", ",d=72"}) {
    for (const char* shape : {"h=2,q=397,causal", "h=7,kvh=1,q=1,k=30001,cache=bf16", "q=23,k=150",
                              "h=3,q=7,model=200", "q=101,k=150,causal,backward"}) {
      EXPECT_NO_THROW(check_shape(library, shape + dim));
    }
  }
}

}  // namespace
}  // namespace attnc::test
