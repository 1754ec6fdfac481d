// The parts of the tuner, on made-up costs and kernels, so that nothing depends on a clock.
#include <cmath>
#include <csignal>
#include <cstring>
#include <fstream>
#include <thread>

#include "compiler/base/files.h"
#include "runtime/cpu/dispatch.h"
#include "tests/support/tester.h"
#include "tools/tune/tuner.h"

namespace attnc::tools {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const compiler::KernelId kKernel = {abi::Target::avx2, compiler::Stage::prefill, {72, 72}};

compiler::Machine machine() { return {"", 32 << 10, 512 << 10}; }

double distance(compiler::Schedule a, compiler::Schedule b) {
  double sum = 0;
  for (size_t i = 0; i < compiler::knobs_of(a).size(); ++i)
    sum += std::abs(std::log((*compiler::knobs_of(a)[i].value + 1.0) /
                             (*compiler::knobs_of(b)[i].value + 1.0)));
  return sum;
}

TEST(Search, ClimbsFromAPoorStartWithoutTryingAnythingTwice) {
  const compiler::Schedule standard = compiler::default_schedule(kKernel);
  const compiler::Schedule goal = compiler::with_knobs(
      standard, "score_rows=4,score_vectors=3,key_block=192,tile_rows=60,edge_rows=30");
  Search search(
      kKernel,
      compiler::with_knobs(standard,
                           "score_rows=1,score_vectors=1,weigh_rows=1,weigh_vectors=1,key_block=8"),
      machine(), {});
  std::set<std::string> seen;
  while (const auto candidate = search.next()) {
    ASSERT_TRUE(seen.insert(compiler::text_of(*candidate)).second);
    ASSERT_EQ(compiler::fault_of(kKernel, *candidate), std::nullopt);
    search.record(*candidate, distance(*candidate, goal) < distance(search.best(), goal));
  }
  EXPECT_EQ(compiler::text_of(search.best()), compiler::text_of(goal));
  EXPECT_EQ(search.tried(), seen.size());
}

TEST(Search, RulesOutWhatWouldSpillOrOverflowACache) {
  const auto promising = [](const std::string& knobs, const compiler::Machine& on) {
    return compiler::is_promising(
        kKernel, compiler::with_knobs(compiler::default_schedule(kKernel), knobs), on);
  };
  EXPECT_TRUE(promising("score_rows=4,score_vectors=3", machine()));
  EXPECT_FALSE(promising("score_rows=5,score_vectors=3", machine()));
  EXPECT_FALSE(promising("score_rows=2,score_vectors=2", machine()));
  EXPECT_TRUE(promising("key_block=256", machine()));
  EXPECT_FALSE(promising("key_block=256", {"", 32 << 10, 128 << 10}));
}

TEST(Search, AnExhaustiveOneReachesFarther) {
  const compiler::KernelId kernel = {abi::Target::avx2, compiler::Stage::decode, {64, 64}};
  const compiler::Schedule far =
      compiler::with_knobs(compiler::default_schedule(kernel),
                           "score_rows=2,weigh_rows=2,weigh_vectors=4,key_block=16,prefetch=0");
  for (const bool exhaustive : {false, true}) {
    Search search(kernel, compiler::default_schedule(kernel), machine(), {exhaustive});
    while (const auto candidate = search.next()) search.record(*candidate, false);
    EXPECT_EQ(search.has_tried(far), exhaustive);
  }
}

TEST(Search, LeavesHeldKnobsAlone) {
  Search search(kKernel, compiler::default_schedule(kKernel), machine(),
                {.held = {"score_rows", "key_block"}});
  while (const auto candidate = search.next()) {
    ASSERT_THAT(compiler::text_of(*candidate, search.best()),
                testing::Not(testing::ContainsRegex("score_rows|key_block")));
    search.record(*candidate, false);
  }
  EXPECT_GT(search.tried(), 20);
}

Ratios ratios_of(std::initializer_list<double> values) {
  Ratios ratios;
  for (const double value : values) ratios.add(value);
  return ratios;
}

TEST(Ratios, AGainMustStandAboveTheNoise) {
  EXPECT_TRUE(
      ratios_of({1.05, 1.04, 1.06, 0.7, 1.05, 1.03, 1.07, 1.05, 1.04}).is_clearly_above(1.01));
  EXPECT_FALSE(ratios_of({1.3, 0.8, 1.2, 0.9, 1.1, 0.95, 1.2, 0.7, 1.1}).is_clearly_above(1.01));
  EXPECT_FALSE(ratios_of({1.002, 1.002, 1.002, 1.002, 1.002, 1.002, 1.002}).is_clearly_above(1.01));
  EXPECT_FALSE(ratios_of({2, 2}).is_clearly_above(1.01));
}

TEST(Ratios, TheSlowerACandidateTheSoonerItIsDropped) {
  EXPECT_TRUE(ratios_of({0.6}).is_hopeless());
  EXPECT_FALSE(ratios_of({0.9}).is_hopeless());
  EXPECT_TRUE(ratios_of({0.9, 0.9}).is_hopeless());
  EXPECT_FALSE(ratios_of({1.0, 0.5, 1.01}).is_hopeless());
}

/// Duels the stock library with a copy whose softmax is `softmax`.
Verdict duel_against(abi::Kernel<abi::SoftmaxArgs> softmax, std::chrono::seconds limit) {
  abi::TargetKernels kernels = *runtime::Backend(nullptr).kernels;
  if (softmax) kernels.steps.softmax[abi::Arithmetic::f32] = softmax;
  attnc_library table = runtime::stock_library();
  table.targets = &kernels;
  table.target_count = 1;
  std::vector<uint64_t> words(sizeof(table) / sizeof(uint64_t));
  std::memcpy(words.data(), &table, sizeof(table));

  const ParamValues params(table, {});
  const auto workload = Workload::make(parse_shape("q=130,d=32"), params);
  const compiler::Clock::time_point end = compiler::Clock::now() + limit;
  return Duel{{workload.get()}, 1, 1, end, end}.run({}, {{}, words});
}

TEST(Duel, SurvivesAChallengerThatIsWrongOrCrashesOrHangs) {
  constexpr std::chrono::seconds kAmple(500);
  const auto wrong = [](const abi::SoftmaxArgs*) { return 0; };
  const auto crash = [](const abi::SoftmaxArgs*) { return std::raise(SIGKILL); };
  const auto hang = [](const abi::SoftmaxArgs*) {
    std::this_thread::sleep_for(std::chrono::hours(1));
    return 0;
  };
  EXPECT_THAT([&] { duel_against(wrong, kAmple); },
              ThrowsMessage<std::runtime_error>(HasSubstr("the result is off by")));
  EXPECT_THAT([&] { duel_against(crash, kAmple); },
              ThrowsMessage<std::runtime_error>(HasSubstr("died of signal 9")));
  EXPECT_THAT([&] { duel_against(hang, std::chrono::seconds(1)); },
              ThrowsMessage<std::runtime_error>(HasSubstr("ran out of time")));
  EXPECT_EQ(duel_against(nullptr, kAmple).ratios.rounds(), 1);
}

TEST(Journal, ALineThatAKillCutShortCostsOnlyItself) {
  const compiler::TemporaryDirectory directory;
  const std::filesystem::path path = directory.path() / "journal";
  Journal(path).append({"a", "b", "won"});
  std::ofstream(path, std::ios::app) << "\na\tc\two";
  Journal(path).append({"a", "", "finished"});
  std::vector<std::string> outcomes;
  Journal journal(path);
  for (const Journal::Record& record : journal.claim("a")) outcomes.push_back(record.outcome);
  EXPECT_THAT(outcomes, testing::ElementsAre("won", "finished"));
}

TEST(Journal, ClosingKeepsOnlyOtherSearches) {
  const compiler::TemporaryDirectory directory;
  const std::filesystem::path path = directory.path() / "journal";
  for (const char* search : {"a", "b"}) Journal(path).append({search, "", "won"});
  for (const char* search : {"a", "b"}) {
    Journal journal(path);
    EXPECT_EQ(journal.claim(search).size(), 1);
    journal.close();
  }
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST(Assign, ShapesGoToTheKernelThatTheRuntimeWouldChoose) {
  const dsl::Spec spec =
      dsl::parse_spec({"s", "name = 's'\nhead_dim = [64, 'any']\ncache_dtype = 'i8'"});
  std::vector<Shape> shapes;
  for (const char* text : {"q=17,d=64", "h=4,kvh=1,q=4,k=99,d=64,cache=i8", "h=4,kvh=1,q=5,d=64",
                           "q=1,d=7", "q=1,model=64"})
    shapes.push_back(parse_shape(text));
  std::vector<std::string> found;
  for (const Assignment& a : assign(spec, shapes, abi::Target::avx2))
    found.push_back(a.kernel.text() + " " + std::to_string(a.shapes.size()));
  EXPECT_THAT(found, testing::ElementsAre("avx2 prefill d=64 2", "avx2 decode d=64 i8 1",
                                          "avx2 decode d=any f32 1", "avx2 projection f32 1"));
}

}  // namespace
}  // namespace attnc::tools
