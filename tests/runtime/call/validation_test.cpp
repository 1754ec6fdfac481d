// Bad arguments get a message that names them, and nothing is written.
#include <cmath>
#include <functional>

#include "runtime/call/library.h"
#include "tests/fuzz/random_call.h"
#include "tests/support/layers.h"

namespace attnc::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;

struct Fault {
  const char* message;
  std::function<void(AttentionArgs&)> plant;
};

class Validation : public testing::Test {
 protected:
  static void expect_refused(const AttentionArgs& sound, const std::vector<Fault>& faults) {
    for (const Fault& fault : faults) {
      AttentionArgs args = sound;
      fault.plant(args);
      EXPECT_THAT(error_of(attnc_attention(&args, nullptr)), HasSubstr(fault.message));
      EXPECT_THAT(values_of(sound.out), Each(IsNan())) << fault.message;
    }
    EXPECT_EQ(attnc_attention(&sound, nullptr), ATTNC_OK) << attnc_last_error();
  }

  const int32_t* list(const std::vector<int32_t>& values) { return memory.copy(values); }

  Memory memory;
  AttentionArgs good = make_args(memory, {.batch = 2, .heads = 4, .kv_heads = 2, .q = 5, .kv = 8});
};

TEST_F(Validation, Tensors) {
  expect_refused(
      good,
      {
          {"q.data is null", [](auto& a) { a.q.data = nullptr; }},
          {"out.data is null", [](auto& a) { a.out.data = nullptr; }},
          {"v.data is not aligned", [](auto& a) { a.v.data = static_cast<char*>(a.v.data) + 1; }},
          {"k.dtype is 0", [](auto& a) { a.k = {}; }},
          {"q is i8", [](auto& a) { a.q.dtype = ATTNC_I8; }},
          {"an i8 cache needs v_scales", [](auto& a) { a.v.dtype = ATTNC_I8; }},
          {"out is bf16, but it must be f32", [](auto& a) { a.out.dtype = ATTNC_BF16; }},
          {"q.shape[2] is -1", [](auto& a) { a.q.shape[2] = -1; }},
          {"k has head dimension 32, but q has 64", [](auto& a) { a.k.shape[3] = 32; }},
          {"k has a batch of 1, but q has 2", [](auto& a) { a.k.shape[0] = 1; }},
          {"4 heads, which is not a multiple of the 3", [](auto& a) { a.k.shape[1] = 3; }},
          {"v has shape [2, 2, 7, 64], but it must be [2, 2, 8, 64]",
           [](auto& a) { a.v.shape[2] = 7; }},
          {"lse has shape", [](auto& a) { a.lse.shape[2] = 4; }},
          {"the last stride of k is 2", [](auto& a) { a.k.strides[3] = 2; }},
          {"the strides of q reach beyond", [](auto& a) { a.q.strides[2] = INT64_MIN; }},
          {"the strides of k reach beyond",
           [](auto& a) { a.k.shape[2] = 1, a.k.strides[2] = INT64_MAX; }},
          {"strides of out make its elements overlap", [](auto& a) { a.out.strides[1] = 0; }},
          {"out is the same memory as k or v", [](auto& a) { a.out.data = a.v.data; }},
          {"an i8 cache needs k_scales", [](auto& a) { a.k.dtype = a.v.dtype = ATTNC_I8; }},
          {"only an i8 cache has scales", [](auto& a) { a.v_scales = a.lse; }},
      });
}

TEST_F(Validation, Options) {
  static const std::array kNaNs = {0.0f, NAN, 0.0f, 0.0f};
  expect_refused(
      good,
      {
          {"scale is set, but has_scale is 0", [](auto& a) { a.scale = 2; }},
          {"has_window is 0", [](auto& a) { a.window_left = 2; }},
          {"has_q_offset is 0", [](auto& a) { a.q_offset = 2; }},
          {"scale is inf", [](auto& a) { a.has_scale = 1, a.scale = INFINITY; }},
          {"at most 1e30", [](auto& a) { a.softcap = 1e38f; }},
          {"softcap is -1", [](auto& a) { a.softcap = -1; }},
          {"tolerance is -0.5; it must be from 0 to 1", [](auto& a) { a.tolerance = -0.5f; }},
          {"tolerance is 1.5", [](auto& a) { a.tolerance = 1.5f; }},
          {"tolerance is nan", [](auto& a) { a.tolerance = NAN; }},
          {"the window is (-2, 0)", [](auto& a) { a.has_window = 1, a.window_left = -2; }},
          {"q_offsets[1] is -2147483648", [&](auto& a) { a.q_offsets = list({0, INT32_MIN}); }},
          {"kv_lengths[1] is 9; it must be from 0 to the capacity of 8",
           [&](auto& a) { a.kv_lengths = list({8, 9}); }},
          {"kv_lengths[0] is -1", [&](auto& a) { a.kv_lengths = list({-1, 0}); }},
          {"alibi_slopes[1]", [](auto& a) { a.alibi_slopes = kNaNs.data(); }},
          {"sinks[1]", [](auto& a) { a.sinks = kNaNs.data(); }},
          {"does not broadcast to [2, 4, 5, 8]",
           [&](auto& a) { a.mask = memory.poisoned(ATTNC_BOOL, {1, 2, 5, 8}); }},
          {"mask.dtype is 0", [](auto& a) { a.mask.data = a.q.data; }},
          {"params_size is 8", [](auto& a) { a.params = a.q.data, a.params_size = 8; }},
          {"struct_size is 0", [](auto& a) { a.struct_size = 0; }},
      });
}

TEST_F(Validation, Pages) {
  good.page_table = list({0, 1, 1, 7});
  good.pages_per_sequence = 2;
  good.kv_lengths = list({16, 8});
  expect_refused(
      good, {
                {"page_table[1][1] is 7, but the cache has 2 pages",
                 [&](auto& a) { a.kv_lengths = list({16, 9}); }},
                {"page_table[0][0] is -1", [&](auto& a) { a.page_table = list({-1, 0, 0, 0}); }},
                {"capacity of 16", [&](auto& a) { a.kv_lengths = list({17, 8}); }},
                {"needs kv_lengths", [](auto& a) { a.kv_lengths = nullptr; }},
                {"power of two", [](auto& a) { a.k.shape[2] = a.v.shape[2] = 6; }},
            });
}

TEST_F(Validation, CumulativeLengths) {
  AttentionArgs ragged = make_args(memory, {.q = 5, .kv = 8});
  ragged.sequences = 2;
  ragged.q_starts = list({0, 2, 5});
  ragged.kv_starts = list({0, 4, 8});
  expect_refused(ragged,
                 {
                     {"q_starts[2] is 1, below the 2 before it",
                      [&](auto& a) { a.q_starts = list({0, 2, 1}); }},
                     {"kv_starts ends at 9, but the tensor has 8 rows",
                      [&](auto& a) { a.kv_starts = list({0, 4, 9}); }},
                     {"kv_starts[0] is -1", [&](auto& a) { a.kv_starts = list({-1, 4, 8}); }},
                     {"sequence 1 has 3 queries",
                      [&](auto& a) { a.mask = memory.poisoned(ATTNC_BOOL, {1, 1, 2, 4}); }},
                 });
}

TEST(RandomCalls, AreRefusedCleanlyOrAnsweredCorrectly) {
  const uint32_t calls = seeds(100'000);
  uint32_t answered = 0;
  for (uint32_t seed = 0; seed < calls; ++seed) {
    std::minstd_rand random(seed + 1);
    std::array<uint8_t, 200> bytes{};
    for (uint8_t& byte : bytes) byte = random() >> 8;
    ASSERT_NO_THROW(answered += random_call(bytes) ? 1 : 0) << "seed " << seed;
  }
  EXPECT_GT(answered, calls / 3);
  EXPECT_LT(answered, 2 * calls / 3);
}

TEST_F(Validation, NullHandles) {
  attnc_plan* plan = nullptr;
  EXPECT_EQ(error_of(attnc_attention(nullptr, nullptr)), "args is null");
  EXPECT_EQ(error_of(attnc_plan_create(&good, nullptr, nullptr)), "plan is null");
  EXPECT_EQ(error_of(attnc_plan_create(nullptr, nullptr, &plan)), "args is null");
  EXPECT_EQ(error_of(attnc_plan_run(plan, &good, nullptr, 0)), "plan is null");
  EXPECT_EQ(error_of(attnc_attention_weights(&good, nullptr, nullptr)), "selection is null");
  EXPECT_EQ(error_of(attnc_merge(nullptr, nullptr)), "args is null");
  EXPECT_EQ(error_of(attnc_layer_run(nullptr, nullptr, nullptr, 0)), "args is null");
}

TEST_F(Validation, APlanRunsWhatIsNoLargerThanItWasMadeFor) {
  AttentionArgs shapes = good;
  shapes.q.data = shapes.k.data = shapes.v.data = shapes.out.data = nullptr;
  const Plan plan(shapes);
  Workspace workspace = plan.workspace();
  const auto run_on = [&](const Sizes& sizes, size_t size) {
    const AttentionArgs args = make_args(memory, sizes);
    return attnc_plan_run(plan.get(), &args, workspace.data(), size);
  };
  const size_t size = workspace.size();
  EXPECT_EQ(run_on({.heads = 4, .kv_heads = 2, .q = 1, .kv = 3}, size), ATTNC_OK);
  EXPECT_THAT(error_of(run_on({.heads = 4, .kv_heads = 2, .q = 6}, size)),
              HasSubstr("at most 2 sequences, 5 queries"));
  EXPECT_THAT(error_of(run_on({.heads = 4, .kv_heads = 2, .dim = 32}, size)),
              HasSubstr("make another plan"));
  EXPECT_THAT(error_of(run_on({.heads = 4}, size)), HasSubstr("4 heads and 2 key heads"));
  EXPECT_THAT(error_of(run_on({.heads = 4, .kv_heads = 2}, size - 1)),
              HasSubstr("the workspace has"));
}

TEST_F(Validation, FieldsFromANewerHeaderMustBeZero) {
  struct {
    attnc_attention_args args;
    int64_t newer;
  } grown = {good, 0};
  grown.args.struct_size = sizeof(grown);
  EXPECT_EQ(attnc_attention(&grown.args, nullptr), ATTNC_OK);
  grown.newer = 1;
  EXPECT_THAT(error_of(attnc_attention(&grown.args, nullptr), ATTNC_UNSUPPORTED),
              HasSubstr("does not know"));
}

TEST_F(Validation, AStructFromAnOlderHeaderIsRefusedAndReadOnlyToItsEnd) {
  // The struct ends at a guard page, so reading the fields that it lacks would fault.
  constexpr size_t kOldSize = offsetof(attnc_options, interrupt);
  Options options;
  options.struct_size = kOldSize;
  const auto* old =
      static_cast<attnc_options*>(std::memcpy(memory.bytes(kOldSize), &options, kOldSize));
  EXPECT_THAT(error_of(attnc_attention(&good, old)), HasSubstr("this release's header"));

  for (const size_t size : {sizeof(options) - 8, sizeof(options) + 4}) {
    options.struct_size = size;
    EXPECT_THAT(error_of(attnc_attention(&good, &options)), HasSubstr("options.struct_size is"));
  }
}

TEST_F(Validation, ALayerFromANewerHeaderCanBePruned) {
  struct {
    attnc_layer_config config;
    int64_t newer;
  } grown = {make_config(memory, 8, 2, 2, 4), 0};
  grown.config.struct_size = sizeof(grown);
  attnc_pruned* pruned = nullptr;
  ASSERT_EQ(attnc_prune(&grown.config, list({0}), 1, &pruned), ATTNC_OK);
  EXPECT_EQ(attnc_pruned_config(pruned)->struct_size, sizeof(attnc_layer_config));
  attnc_pruned_destroy(pruned);
}

TEST_F(Validation, WhatNoKernelCanDoIsUnsupported) {
  const AttentionArgs wide = make_args(memory, {.dim = 577});
  EXPECT_THAT(error_of(attnc_attention(&wide, nullptr), ATTNC_UNSUPPORTED),
              HasSubstr("limit of 576"));
  Options options;
  options.target = "sse9";
  EXPECT_THAT(error_of(attnc_attention(&good, &options), ATTNC_UNSUPPORTED),
              HasSubstr(runtime::list_targets(runtime::stock_library())));
  const attnc_library foreign = {.abi_version = abi::kVersion + 1};
  options.library = &foreign;
  EXPECT_THAT(error_of(attnc_attention(&good, &options), ATTNC_UNSUPPORTED),
              HasSubstr("generate it again"));
}

TEST_F(Validation, WeightsOfAHeadThatIsNotThere) {
  WeightsArgs wanted;
  wanted.weights = memory.poisoned(ATTNC_F32, {2, 1, 5, 8});
  wanted.heads = list({4});
  EXPECT_THAT(error_of(attnc_attention_weights(&good, &wanted, nullptr)),
              HasSubstr("heads lists 4"));
  EXPECT_THAT(values_of(wanted.weights), Each(IsNan()));
}

}  // namespace
}  // namespace attnc::test
