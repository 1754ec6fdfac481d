// Paged and ragged keys, the merge, and the promise of the same bits.
#include <cfloat>
#include <functional>
#include <numeric>

#include "runtime/base/range.h"
#include "runtime/base/tensor.h"
#include "tests/support/tester.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

using runtime::i32;

ATTNC_ON(Caches, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW, ATTNC_GPUS);
ATTNC_ON(Merging, ATTNC_CPUS, ATTNC_NARROW, "cuda");
ATTNC_ON(CpuCaches, ATTNC_CPUS, ATTNC_NARROW);

/// Runs, and returns the output followed by the log-sum-exp.
std::vector<double> results_of(const AttentionArgs& args, const Options& options) {
  fill(args.out, kNaN);
  run(args, options);
  std::vector<double> results = values_of(args.out);
  for (const double lse : values_of(args.lse)) results.push_back(lse);
  return results;
}

/// The same problem with its keys scattered over pages. Unused memory holds NaN.
AttentionArgs paged(Memory& m, AttentionArgs args, int64_t page_size) {
  const int64_t batch = args.k.shape[0];
  const int64_t pages = runtime::ceil_div(args.k.shape[2], page_size);
  if (!args.kv_lengths) args.kv_lengths = m.copy(std::vector(batch, i32(args.k.shape[2])));
  std::vector<int32_t> table((batch * pages) + 2);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, m.random());
  for (attnc_tensor* t : {&args.k, &args.v, &args.k_scales, &args.v_scales}) {
    if (!t->data) continue;
    const attnc_tensor pool =
        m.poisoned(t->dtype, {std::ssize(table), t->shape[1], page_size, t->shape[3]},
                   m.pick({Layout::bhsd, Layout::bshd}));
    for_each_index(t->shape, [&](int64_t b, int64_t h, int64_t j, int64_t d) {
      if (j >= args.kv_lengths[b]) return;
      const int64_t to =
          reference::index_of(pool, table[(b * pages) + (j / page_size)], h, j % page_size, d);
      reference::store(pool.data, pool.dtype, to, reference::at(*t, b, h, j, d));
    });
    *t = pool;
  }
  table.resize(batch * pages);
  for (int64_t p = 0; p < batch * pages; ++p) {
    if (p % pages * page_size >= args.kv_lengths[p / pages]) table[p] = -1;
  }
  args.page_table = m.copy(table);
  args.pages_per_sequence = pages;
  return args;
}

/// Prefill and decode sequences side by side.
AttentionArgs random_ragged(Memory& m, Sizes sizes) {
  std::vector<int32_t> q_starts = {0};
  std::vector<int32_t> kv_starts = {0};
  for (int64_t b = m.pick(1, 6); b > 0; --b) {
    const int64_t queries = m.pick({0, 1, 1, 2, 16, 17, 70});
    q_starts.push_back(q_starts.back() + i32(queries));
    kv_starts.push_back(kv_starts.back() + i32(m.pick(0, queries <= 16 ? 3500 : 300)));
  }
  sizes.q = q_starts.back();
  sizes.kv = kv_starts.back();
  AttentionArgs args = make_args(m, sizes);
  args.causal = 1;
  args.sequences = std::ssize(q_starts) - 1;
  args.q_starts = m.copy(q_starts);
  args.kv_starts = m.copy(kv_starts);
  return args;
}

TEST_P(Caches, PagedEqualsContiguous) {
  for (uint32_t seed = 0; seed < seeds(on_gpu() ? 40 : 120); ++seed) {
    memory = Memory(seed);
    const AttentionArgs args = random_args(memory, type);
    const int64_t page_size = int64_t{1} << (seed % 10);
    if (on_gpu()) {
      // Its splits follow the capacity, which pages round up, so the bits may differ.
      ASSERT_TRUE(matches_reference(paged(memory, args, page_size))) << "seed " << seed;
      continue;
    }
    ASSERT_EQ(results_of(paged(memory, args, page_size), options), results_of(args, options))
        << "seed " << seed;
  }
}

TEST_P(Caches, SteppingEqualsTheFullCausalResult) {
  for (uint32_t seed = 0; seed < seeds(on_gpu() ? 4 : 12); ++seed) {
    memory = Memory(seed);
    const int64_t length = memory.pick(20, 150);
    AttentionArgs full =
        make({.heads = 4, .kv_heads = 2, .q = length, .dim = memory.pick({32, 64, 24})});
    full.causal = 1;
    AttentionArgs step = full;
    step.k = memory.poisoned(type, {1, 2, 160, full.k.shape[3]});
    step.v = memory.poisoned(type, {1, 2, 160, full.k.shape[3]});
    for (int32_t done = 0; done < length;) {
      const int64_t count = std::min(memory.pick({1, 1, 1, 3, 20}), i32(length - done));
      fill(slice(step.k, 2, 0, done + count),
           [&](auto... at) { return reference::at(full.k, at...); });
      fill(slice(step.v, 2, 0, done + count),
           [&](auto... at) { return reference::at(full.v, at...); });
      step.q = slice(full.q, 2, done, count);
      step.out = slice(full.out, 2, done, count);
      step.lse = slice(full.lse, 2, done, count);
      done += i32(count);
      step.kv_lengths = memory.copy<int32_t>({done});
      run(step, options);
    }
    EXPECT_LE(reference::compare(full).output.relative(), bound(type)) << "seed " << seed;
  }
}

TEST_P(Caches, RaggedQueriesOverPages) {
  AttentionArgs args =
      make({.batch = 3, .heads = 4, .kv_heads = 2, .kv = 1500, .cache = ATTNC_BF16});
  args.kv_lengths = memory.copy<int32_t>({1500, 61, 700});
  args = paged(memory, args, 16);
  const AttentionArgs queries = make({.heads = 4, .q = 64, .kv = 0, .layout = Layout::bshd});
  args.q = queries.q;
  args.out = queries.out;
  args.lse = queries.lse;
  args.causal = 1;
  args.sequences = 3;
  args.q_starts = memory.copy<int32_t>({0, 1, 62, 64});
  EXPECT_TRUE(matches_reference(args));
}

TEST_P(Caches, RaggedBatchesMixPrefillAndDecode) {
  for (uint32_t seed = 0; seed < seeds(12); ++seed) {
    memory = Memory(seed);
    const Sizes sizes = {.heads = memory.pick({2, 6}), .kv_heads = 2, .dim = 32, .type = type};
    ASSERT_TRUE(matches_reference(random_ragged(memory, sizes))) << "seed " << seed;
  }
}

TEST_P(CpuCaches, ASequenceHasTheSameBitsAloneOrInARaggedBatch) {
  for (uint32_t seed = 0; seed < seeds(12); ++seed) {
    memory = Memory(seed);
    const AttentionArgs batch =
        random_ragged(memory, {.heads = memory.pick({2, 8}), .kv_heads = 2, .dim = 32});
    ASSERT_TRUE(matches_reference(batch)) << "seed " << seed;
    const std::vector<double> together = values_of(batch.out);
    fill(batch.out, kNaN);
    for (int64_t b = 0; b < batch.sequences; ++b) {
      const auto part = [&](const attnc_tensor& t, const int32_t* starts) {
        return slice(t, 2, starts[b], starts[b + 1] - starts[b]);
      };
      AttentionArgs alone;
      alone.causal = 1;
      alone.q = part(batch.q, batch.q_starts);
      alone.out = part(batch.out, batch.q_starts);
      alone.k = part(batch.k, batch.kv_starts);
      alone.v = part(batch.v, batch.kv_starts);
      run(alone, options);
    }
    ASSERT_EQ(values_of(batch.out), together) << "seed " << seed;
  }
}

TEST_P(CpuCaches, TheBitsDoNotDependOnTheThreadCount) {
  for (uint32_t seed = 0; seed < seeds(60); ++seed) {
    memory = Memory(seed);
    AttentionArgs args;
    switch (seed % 10) {
      case 0:
        args = make_args(
            memory,
            {.heads = memory.pick(1, 9), .kv_heads = 1, .q = memory.pick(1, 16), .kv = 9000});
        break;
      case 1: args = random_ragged(memory, {.heads = 4, .kv_heads = 1}); break;
      case 2: args = make_args(memory, {.q = memory.pick(500, 1500)}); break;
      default: args = random_args(memory);
    }
    options.threads = 1;
    const std::vector<double> expected = results_of(args, options);
    for (const int threads : {2, 3, 7}) {
      options.threads = threads;
      ASSERT_EQ(results_of(args, options), expected)
          << "seed " << seed << ", " << threads << " threads";
    }
  }
}

TEST_P(CpuCaches, HeadsInsideTokensGiveTheBitsOfHeadsApart) {
  for (uint32_t seed = 0; seed < seeds(24); ++seed) {
    memory = Memory(seed);
    constexpr std::array kTypes = {ATTNC_F32, ATTNC_F16,  ATTNC_BF16,
                                   ATTNC_I8,  ATTNC_Q8_0, ATTNC_Q4_0};
    Sizes sizes = {.batch = memory.pick(1, 2),
                   .kv_heads = memory.pick({2, 3, 6, 12}),
                   .kv = memory.pick(1, memory.pick({400, 3300})),
                   .dim = 32,
                   .cache = kTypes.at(seed % kTypes.size()),
                   .layout = Layout::bshd};
    sizes.heads = sizes.kv_heads * memory.pick({1, 3, 7, 16});
    sizes.q = memory.pick({1, 1, 2, 5});
    AttentionArgs inside = make_args(memory, sizes);
    inside.causal = 1;
    inside.has_window = seed % 5 == 0 ? 1 : 0;
    inside.window_left = inside.has_window * memory.pick(0, sizes.kv);
    inside.sinks = static_cast<float*>(memory.normal(ATTNC_F32, {1, 1, 1, sizes.heads}).data);
    if (seed % 4 != 0) {
      // Each key head hides other blocks.
      inside.mask = memory.poisoned(ATTNC_F32, {1, sizes.heads, 1, sizes.kv});
      fill(inside.mask, [&](auto, int64_t h, auto, int64_t j) {
        return ((h * sizes.kv_heads / sizes.heads) + (j / 300)) % 3 == 0 ? -kInfinity : 0;
      });
    }
    AttentionArgs apart = inside;
    for (attnc_tensor* t : {&apart.k, &apart.v}) {
      const attnc_tensor copy = memory.poisoned(t->dtype, runtime::shape_of(*t));
      for_each_index(runtime::shape_like(copy, 1).data(), [&](auto b, auto h, auto j, auto) {
        std::copy_n(runtime::row_of(*t, b, h, j), runtime::row_bytes(copy),
                    runtime::row_of(copy, b, h, j));
      });
      *t = copy;
    }
    const std::vector<double> expected = results_of(apart, options);
    for (const int threads : {1, 2, 7}) {
      options.threads = threads;
      ASSERT_EQ(results_of(inside, options), expected)
          << "seed " << seed << ", " << threads << " threads";
    }
  }
}

TEST_P(Merging, MergedPartsEqualTheWhole) {
  for (const attnc_dtype stored : {ATTNC_F32, ATTNC_BF16}) {
    AttentionArgs whole =
        make_args(memory, {.batch = 2, .heads = 3, .q = 70, .kv = 60, .dim = 24, .type = stored});
    whole.causal = whole.has_q_offset = 1;
    whole.q_offset = -5;  // so that some rows are empty in every part
    std::vector<attnc_tensor> outs;
    std::vector<attnc_tensor> lses;
    // One launch on CUDA takes 8 parts.
    const int64_t each = stored == ATTNC_F32 ? 3 : 20;
    for (int64_t first = 0; first < 60; first += each) {
      AttentionArgs part = whole;
      part.k = slice(whole.k, 2, first, each);
      part.v = slice(whole.v, 2, first, each);
      part.q_offset -= first;
      part.out = outs.emplace_back(memory.poisoned(stored, {2, 3, 70, 24}, Layout::bshd));
      part.lse = lses.emplace_back(memory.poisoned(ATTNC_F32, {2, 3, 70, 1}));
      run(part, options);
    }
    MergeArgs args;
    args.parts = std::ssize(outs);
    args.outs = outs.data();
    args.lses = lses.data();
    args.out = whole.out = outs[1];
    args.lse = whole.lse = lses[1];
    merge(args, options);
    wait_for_gpu();
    const reference::Errors errors = reference::compare(whole);
    EXPECT_LE(errors.output.relative(), bound(stored));
    EXPECT_LE(errors.log_sum_exp.relative(), bound(ATTNC_F32));

    outs[2].shape[2] = 69;
    EXPECT_THAT(error_of(attnc_merge(&args, &options)),
                testing::HasSubstr("outs[2] has shape [2, 3, 69, 24]"));
  }
}

TEST_P(Merging, MergeRefusesPartsWhoseSharesAreLost) {
  const auto part = [&](attnc_dtype stored, int64_t width, double value) {
    const attnc_tensor t = memory.poisoned(stored, {1, 1, 1, width});
    fill(t, value);
    return t;
  };
  const std::array outs = {part(ATTNC_F32, 8, FLT_MAX), part(ATTNC_F32, 8, FLT_MAX)};
  MergeArgs args;
  args.parts = 2;
  args.outs = outs.data();
  const auto merged = [&](double first, double second) {
    const std::array lses = {part(ATTNC_F32, 1, first), part(ATTNC_F32, 1, second)};
    args.lses = lses.data();
    args.out = part(ATTNC_F32, 8, on_gpu() ? 0 : kNaN);
    const attnc_status status = attnc_merge(&args, &options);
    wait_for_gpu();
    return status;
  };
  for (const double bias : {-1e9, -double{FLT_MAX}, 1e9}) {
    if (on_gpu()) {  // The host cannot read them, so the row is NaN.
      EXPECT_EQ(merged(bias, bias), ATTNC_OK);
    } else {
      EXPECT_THAT(error_of(merged(bias, bias)), testing::HasSubstr("too coarsely"));
    }
    EXPECT_THAT(values_of(args.out), testing::Each(testing::IsNan()));
    EXPECT_EQ(merged(bias, -kInfinity), ATTNC_OK);
    EXPECT_EQ(merged(0, bias), ATTNC_OK);
  }
  for (int n = 0; n < 20; ++n) {
    ASSERT_EQ(merged(-1e4, -1e4 + (n / 7.0)), ATTNC_OK);
    EXPECT_THAT(values_of(args.out), testing::Each(testing::DoubleNear(FLT_MAX, 1e-6 * FLT_MAX)));
  }
}

TEST_P(Caches, AMaskThatMayBePackedIsRefused) {
  AttentionArgs args = make({.q = 8});
  args.sequences = 2;
  args.q_starts = args.kv_starts = memory.copy<int32_t>({0, 3, 8});
  const auto with_mask = [&](Shape shape, auto visible) {
    args.mask = memory.poisoned(ATTNC_BOOL, shape);
    fill(args.mask, [&](int64_t, int64_t, int64_t i, int64_t j) { return visible(i, j); });
    return attnc_attention(&args, &options);
  };
  const auto own_sequence = [](int64_t i, int64_t j) { return (i < 3) == (j < 3); };
  for (const Shape shape : {Shape{1, 1, 8, 8}, {1, 1, 1, 8}, {1, 1, 8, 1}})
    EXPECT_THAT(error_of(with_mask(shape, own_sequence)), testing::HasSubstr("whole ragged batch"));
  for (const Shape shape : {Shape{2, 1, 8, 8}, {1, 1, 5, 5}}) {
    ASSERT_EQ(with_mask(shape, own_sequence), ATTNC_OK);
    EXPECT_TRUE(matches_reference(args));
  }
  if (on_gpu()) return;
  ASSERT_EQ(with_mask({1, 1, 8, 8}, std::greater_equal()), ATTNC_OK);
  EXPECT_TRUE(matches_reference(args));
}

}  // namespace
}  // namespace attnc::test
