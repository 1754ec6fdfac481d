// What the application around the library may do to it.
#include <dlfcn.h>
#include <pthread.h>

#include <filesystem>
#include <functional>
#include <utility>

#include "tests/support/allocations.h"
#include "tests/support/layers.h"
#include "tools/reference/attention.h"

namespace attnc::test {
namespace {

/// One call of each kind, from the C API. Each frees what it creates.
class Hosts : public testing::Test {
 protected:
  using Call = std::function<attnc_status()>;

  Hosts() {
    options.threads = 3;
    weights.weights = memory.poisoned(ATTNC_F32, {1, 2, 60, 60});
    statistics.entropy = memory.poisoned(ATTNC_F32, {1, 2, 60, 1});
    merge.parts = 1;
    merge.outs = &args.out;
    merge.lses = &args.lse;
    merge.out = memory.poisoned(ATTNC_F32, {1, 2, 60, 64});
    config.rotary = ATTNC_ROTARY_HALVES;
  }

  attnc_status run_pruned_layer() {
    const int32_t removed = 1;
    attnc_pruned* pruned = nullptr;
    attnc_layer* layer = nullptr;
    attnc_status status = attnc_prune(&config, &removed, 1, &pruned);
    if (status == ATTNC_OK)
      status = attnc_layer_create(attnc_pruned_config(pruned), &options, &layer);
    tokens.cache = nullptr;
    if (status == ATTNC_OK) status = attnc_cache_create(layer, 1, 60, ATTNC_BF16, &tokens.cache);
    if (status == ATTNC_OK) status = attnc_layer_run(layer, &tokens, nullptr, 0);
    attnc_cache_destroy(tokens.cache);
    attnc_layer_destroy(layer);
    attnc_pruned_destroy(pruned);
    return status;
  }

  Memory memory;
  Options options;
  AttentionArgs args = make_args(memory, {.heads = 2, .q = 60});
  GradientArgs gradients = make_gradients(memory, args);
  WeightsArgs weights;
  StatisticsArgs statistics;
  MergeArgs merge;
  LayerConfig config = make_config(memory, 96, 3, 3, 32);
  LayerArgs tokens = make_call(memory, config, 1, 60);
  std::vector<Call> calls = {
      [this] { return attnc_attention(&args, &options); },
      [this] { return attnc_attention_backward(&args, &gradients, &options); },
      [this] { return attnc_attention_weights(&args, &weights, &options); },
      [this] { return attnc_attention_statistics(&args, &statistics, &options); },
      [this] { return attnc_merge(&merge, &options); },
      [this] { return run_pruned_layer(); },
      [this] {
        attnc_plan* plan = nullptr;
        const attnc_status status = attnc_plan_create(&args, &options, &plan);
        attnc_plan_destroy(plan);
        return status;
      },
  };
};

TEST_F(Hosts, AnyAllocationMayFail) {
  for (const Call& call : calls) {
    int refusals = 0;
    for (int64_t n = 0;; ++n) {
      allocations() = {.failing = n};
      const attnc_status status = call();
      const Allocations used = std::exchange(allocations(), {});
      // A pool that cannot grow, for one, is no reason to fail.
      if (status != ATTNC_OK) {
        EXPECT_EQ(error_of(status, ATTNC_OUT_OF_MEMORY), "out of memory") << "allocation " << n;
        ++refusals;
      }
      if (used.count <= n) break;
    }
    EXPECT_GT(refusals, 0);
    EXPECT_EQ(call(), ATTNC_OK);
  }
  EXPECT_LE(reference::compare(args).output.relative(), 1e-5);
}

TEST_F(Hosts, AStackOf64KiBIsEnough) {
  pthread_attr_t small;
  pthread_attr_init(&small);
  ASSERT_EQ(pthread_attr_setstacksize(&small, std::max<size_t>(64 << 10, PTHREAD_STACK_MIN)), 0);
  const auto run_all = [](void* data) -> void* {
    for (const Call& call : *static_cast<std::vector<Call>*>(data)) EXPECT_EQ(call(), ATTNC_OK);
    EXPECT_EQ(attnc_attention(nullptr, nullptr), ATTNC_INVALID_ARGUMENT);
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &small, run_all, &calls), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&small);
}

TEST_F(Hosts, TheSharedRuntimeUnloadsWithItsThreads) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto before = threads();
  for (int round = 0; round < 3; ++round) {
    void* const library = dlopen(ATTNC_SHARED_RUNTIME, RTLD_NOW);
    ASSERT_NE(library, nullptr);
    const auto attend =
        reinterpret_cast<decltype(&attnc_attention)>(dlsym(library, "attnc_attention"));
    EXPECT_EQ(attend(nullptr, nullptr), ATTNC_INVALID_ARGUMENT);
    EXPECT_EQ(attend(&args, &options), ATTNC_OK);
    EXPECT_GT(threads(), before);
    dlclose(library);
    EXPECT_EQ(dlopen(ATTNC_SHARED_RUNTIME, RTLD_NOW | RTLD_NOLOAD), nullptr);
    // The kernel lists a thread for a moment after it has been joined.
    for (int wait = 0; wait < 500 && threads() > before; ++wait) usleep(10'000);
    EXPECT_EQ(threads(), before);
  }
  EXPECT_LE(reference::compare(args).output.relative(), 1e-5);
}

TEST_F(Hosts, WorkspacesGrowNoFasterThanTheTensors) {
  const auto sizes = [&](int64_t batch, int64_t heads, int64_t length) {
    AttentionArgs shapes;
    shapes.q = shapes.k = shapes.v = shapes.out =
        attnc_bhsd(nullptr, ATTNC_F32, batch, heads, length, 64);
    const Plan plan(shapes, options);
    tokens.batch = batch;
    tokens.length = length;
    const Layer layer(make_config(memory, 8, heads, heads, 64), options);
    return std::array{plan.workspace_size(), plan.backward_workspace_size(shapes, {}),
                      layer.workspace_size(tokens)};
  };
  const auto usual = sizes(8, 12, 2048);
  for (const auto& large : {sizes(80, 12, 2048), sizes(8, 120, 2048), sizes(8, 12, 20480)}) {
    for (size_t n = 0; n < usual.size(); ++n) EXPECT_LE(large.at(n), 10 * usual.at(n)) << n;
  }
}

}  // namespace
}  // namespace attnc::test
