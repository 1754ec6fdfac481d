// The pool, callers' executors, and what a call leaves of its thread's state.
#include <sys/wait.h>
#include <xmmintrin.h>

#include <atomic>
#include <cfenv>
#include <filesystem>
#include <set>
#include <thread>

#include "compiler/files.h"
#include "runtime/cpu.h"
#include "runtime/pool.h"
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
  std::vector<AttentionArgs> calls(6, args);
  for (AttentionArgs& call : calls) {
    call.out = memory.poisoned(ATTNC_F32, {1, 4, 200, 64});
    call.lse = {};
  }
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

TEST_F(Threads, WorksAfterFork) {
  const pid_t child = fork();
  if (child == 0)
    _exit(attnc_attention(&args, &options) == ATTNC_OK && values_of(args.out) == expected ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Threads, TheFloatingPointModeIsNeitherUsedNorChanged) {
  std::fesetround(FE_UPWARD);
  const unsigned before = _mm_getcsr() | _MM_EXCEPT_MASK;
  attention(args, options);
  const unsigned after = _mm_getcsr() | _MM_EXCEPT_MASK;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(after, before);
  EXPECT_EQ(values_of(args.out), expected);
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
