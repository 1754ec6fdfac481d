// The pool, callers' executors, and what a call leaves of its thread's state.
#include <sys/wait.h>

#include <atomic>
#include <cfenv>
#include <filesystem>
#include <set>
#include <thread>

#include "compiler/base/files.h"
#include "runtime/threads/cores.h"
#include "runtime/threads/pool.h"
#include "tests/support/tester.h"

namespace attnc::test {
namespace {

class Threads : public testing::Test {
 protected:
  Threads() {
    args.causal = 1;
    options.threads = 3;
    attention(args, options);
    expected = values_of(args.out);
    fill(args.out, kNaN);
  }

  /// Of the call, each with an output of its own.
  std::vector<AttentionArgs> copies(size_t count) {
    std::vector<AttentionArgs> calls(count, args);
    for (AttentionArgs& call : calls) {
      call.out = memory.poisoned(ATTNC_F32, {1, 4, 200, 64});
      call.lse = {};
    }
    return calls;
  }

  Memory memory;
  AttentionArgs args = make_args(memory, {.heads = 4, .q = 200});
  Options options;
  std::vector<double> expected;
};

TEST_F(Threads, ThePoolRunsTasksAtOnce) {
  // Each waits for all, so this ends only if three threads really take part.
  struct Meeting {
    std::atomic<int> arrived = 0;
    std::array<std::thread::id, 3> threads;
  } meeting;
  runtime::run_on_pool(
      3,
      [](void* data, int32_t index) {
        Meeting& shared = *static_cast<Meeting*>(data);
        shared.threads.at(index) = std::this_thread::get_id();
        for (++shared.arrived; shared.arrived < 3;) std::this_thread::yield();
      },
      &meeting);
  EXPECT_EQ(std::set(meeting.threads.begin(), meeting.threads.end()).size(), 3);
}

TEST_F(Threads, AnInterruptedCallStopsEarly) {
  args = make_args(memory, {.heads = 12, .q = 800, .kv = 50, .dim = 8});
  const GradientArgs gradients = make_gradients(memory, args);
  std::atomic<int> tasks_left = 0;
  options.interrupt = {
      [](void* left) -> int32_t { return --*static_cast<std::atomic<int>*>(left) < 0; },
      &tasks_left};
  const auto is_partly_written = testing::AllOf(testing::Contains(testing::IsNan()),
                                                testing::Contains(testing::Not(testing::IsNan())));
  tasks_left = 4;
  EXPECT_EQ(attnc_attention(&args, &options), ATTNC_INTERRUPTED);
  EXPECT_THAT(values_of(args.out), is_partly_written);

  tasks_left = 1000;
  ASSERT_EQ(attnc_attention(&args, &options), ATTNC_OK);
  tasks_left = 4;
  EXPECT_EQ(attnc_attention_backward(&args, &gradients, &options), ATTNC_INTERRUPTED);
  EXPECT_THAT(values_of(gradients.d_q), is_partly_written);
}

/// Runs its tasks one after another, last first, and notes how many it was given.
attnc_executor backwards(int32_t& given) {
  return {[](void* context, int32_t count, void (*task)(void*, int32_t), void* data) {
            *static_cast<int32_t*>(context) = count;
            while (count-- > 0) task(data, count);
          },
          &given};
}

TEST_F(Threads, AnExecutorMayRunTasksInAnyOrder) {
  int32_t given = 0;
  options.executor = backwards(given);
  attention(args, options);
  EXPECT_EQ(given, 3);
  EXPECT_EQ(values_of(args.out), expected);
}

TEST_F(Threads, OneSequenceWithOneKeyHeadFillsEveryThread) {
  int32_t given = 0;
  options.executor = backwards(given);
  options.threads = 16;
  attention(make_args(memory, {.heads = 8, .kv_heads = 1, .kv = 32768, .dim = 32}), options);
  EXPECT_EQ(given, 16);
}

TEST_F(Threads, ManyThreadsShareAPlan) {
  const Plan plan(args, options);
  const std::vector<AttentionArgs> calls = copies(6);
  {
    std::vector<std::jthread> threads(calls.size());
    std::ranges::transform(calls, threads.begin(), [&](const AttentionArgs& call) {
      return std::jthread([&] {
        Workspace workspace = plan.workspace();
        for (int i = 0; i < 20; ++i) plan.run(call, workspace);
      });
    });
  }
  for (const AttentionArgs& call : calls) EXPECT_EQ(values_of(call.out), expected);
}

TEST_F(Threads, ACallMayComeFromInsideAParallelLoop) {
  struct Loop {
    Options options;
    std::vector<AttentionArgs> calls;
    std::atomic<size_t> next = 0;
  } loop = {options, copies(5)};
  runtime::run_on_pool(
      3,
      [](void* data, int32_t) {
        Loop& shared = *static_cast<Loop*>(data);
        for (size_t n = 0; (n = shared.next++) < shared.calls.size();)
          attention(shared.calls[n], shared.options);
      },
      &loop);
  for (const AttentionArgs& call : loop.calls) EXPECT_EQ(values_of(call.out), expected);
}

TEST_F(Threads, TheRelayGivesOneResultOnAnyThreads) {
  // Several items to a key head, and a mask that makes all key heads follow each other.
  AttentionArgs tall = make_args(memory, {.batch = 2, .heads = 2, .q = 1200, .kv = 300, .dim = 2});
  for (const bool chained : {false, true}) {
    if (chained) tall.mask = memory.normal(ATTNC_F32, {1, 1, 1, 300});
    const GradientArgs g = make_gradients(memory, tall);
    attention(tall, options);
    attention_backward(tall, g, options);
    const std::vector<double> d_k = values_of(g.d_k);
    const std::vector<double> d_mask = values_of(g.d_mask);
    int32_t given = 0;
    Options other;
    other.threads = 8;
    for (const attnc_executor executor : {attnc_executor{}, backwards(given)}) {
      other.executor = executor;
      fill(g.d_k, kNaN);
      attention_backward(tall, g, other);
      EXPECT_TRUE(values_of(g.d_k) == d_k && values_of(g.d_mask) == d_mask);
    }
    EXPECT_EQ(given, 8);
  }
}

TEST_F(Threads, SplitKeysMeetAcrossThreads) {
  const AttentionArgs decode =
      make_args(memory, {.heads = 4, .kv_heads = 1, .kv = 9000, .dim = 32});
  attention(decode, options);
  const std::vector<double> spread = values_of(decode.out);
  options.threads = 1;
  attention(decode, options);
  EXPECT_EQ(values_of(decode.out), spread);
}

#ifdef __x86_64__  // qemu-user cannot start threads in a forked child.
TEST_F(Threads, WorksAfterForkEvenWhileAnotherThreadIsInACall) {
  const std::jthread busy([&, call = copies(1).front()](const std::stop_token& stop) {
    const Plan plan(call, options);
    Workspace workspace = plan.workspace();
    while (!stop.stop_requested()) plan.run(call, workspace);
  });
  for (int n = 0; n < 5; ++n) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const pid_t child = fork();
    if (child == 0)
      _exit(attnc_attention(&args, &options) == ATTNC_OK && values_of(args.out) == expected ? 0
                                                                                            : 1);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}
#endif

TEST_F(Threads, TheFloatingPointModeIsNeitherUsedNorChanged) {
  // Its default scale is inexact, and its NaN raises the invalid flag.
  AttentionArgs odd = make_args(memory, {.heads = 2, .q = 200, .dim = 80});
  fill(slice(odd.q, 1, 1, 1), kNaN);
  attention(odd, options);
  const std::vector<double> nearest = values_of(slice(odd.out, 1, 0, 1));
  for (const int rounding : {FE_UPWARD, FE_DOWNWARD}) {
    std::fesetround(rounding);
    std::feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_ALL_EXCEPT);
    const auto state = [] {
      return std::tuple(std::fegetround(), fegetexcept(), std::fetestexcept(FE_ALL_EXCEPT));
    };
    const auto before = state();
    const attnc_status status = attnc_attention(&odd, &options);
    const auto after = state();
    const volatile float tiny = std::numeric_limits<float>::min();
    fedisableexcept(FE_ALL_EXCEPT);
    const volatile float half = tiny / 2;
    const volatile float sum = 1 + (rounding == FE_UPWARD ? tiny : -tiny);
    std::fesetenv(FE_DFL_ENV);
    EXPECT_EQ(status, ATTNC_OK);
    EXPECT_EQ(after, before);
    EXPECT_TRUE(half != 0 && sum != 1) << "denormals are flushed, or the rounding is lost";
    EXPECT_EQ(values_of(slice(odd.out, 1, 0, 1)), nearest);
  }
}

TEST_F(Threads, TheDefaultFollowsTheAffinityMask) {
  std::jthread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(attnc_default_threads(), 1);
  }).join();
}

TEST(Cgroups, TheTightestQuotaOnThePathCounts) {
  const compiler::TemporaryDirectory root;
  const auto write = [&](const std::string& file, std::string_view text) {
    std::filesystem::create_directories((root.path() / file).parent_path());
    compiler::write_atomically(root.path() / file, {text});
  };
  write("a/b/cpu.max", "max 100000\n");
  EXPECT_EQ(runtime::cgroup_cores(root.path(), "/a/b"), 0);
  write("a/cpu.max", "250000 100000\n");
  EXPECT_EQ(runtime::cgroup_cores(root.path(), "/a/b"), 3);
  write("cpu.cfs_quota_us", "50000\n");
  write("cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(runtime::cgroup_cores(root.path(), "/a/b"), 1);
}

}  // namespace
}  // namespace attnc::test
