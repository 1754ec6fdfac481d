// A hidden pair changes no result, whatever its rows hold.
#include <cstring>

#include "runtime/base/tensor.h"
#include "tests/support/tester.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

ATTNC_ON(Hidden, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW, ATTNC_GPUS);

attnc_tensor one_row(const attnc_tensor& t, int64_t b, int64_t h, int64_t row) {
  return slice(slice(slice(t, 0, b, 1), 1, h, 1), 2, row, 1);
}

/// Makes a row NaN in any type, or puts `value` in one component of a row of floats.
void spoil(Memory& m, const attnc_tensor& row, double value) {
  if (runtime::is_float(row.dtype) && m.chance(0.5)) {
    fill(slice(row, 3, m.pick(0, row.shape[3] - 1), 1), value);
  } else {
    std::memset(row.data, 0xFF, runtime::row_bytes(row));
  }
}

/// Spoils some of the keys and values that one row does not see. Other rows may see them.
void spoil_around(Memory& m, const AttentionArgs& args, const reference::Index& row, double value) {
  const auto [b, h, i, unused] = row;
  const std::vector<double> weights = reference::attend(args, {}, b, h, i).softmax;
  const bool scaled = args.k.dtype == ATTNC_I8;
  const int64_t kv_head = h / (args.q.shape[1] / args.k.shape[1]);
  const double share = m.pick({0.03, 1.0});
  for (int64_t j = 0; j < std::ssize(weights); ++j) {
    if (weights[j] != 0) continue;
    if (m.chance(share))
      spoil(m, one_row(scaled ? args.v_scales : args.v, b, kv_head, j), scaled ? kNaN : value);
    if (m.chance(share / 3))
      spoil(m, one_row(scaled ? args.k_scales : args.k, b, kv_head, j), kNaN);
  }
}

reference::Index any_row(Memory& m, const attnc_tensor& q) {
  return {m.pick(0, q.shape[0] - 1), m.pick(0, q.shape[1] - 1), m.pick(0, q.shape[2] - 1), 0};
}

TEST_P(Hidden, KeysReachOnlyTheRowsThatSeeThem) {
  for (uint32_t seed = 0; seed < seeds(on_gpu() ? 10 : 80); ++seed) {
    memory = Memory(seed);
    AttentionArgs args = random_args(memory, type);
    const bool fits_blocks = args.k.shape[3] % 32 == 0 && args.v.shape[3] % 32 == 0;
    if (!on_gpu() && fits_blocks && args.k.dtype != ATTNC_I8 && memory.chance(0.3)) {
      const attnc_dtype blocks = memory.pick({ATTNC_Q8_0, ATTNC_Q4_0});
      for (attnc_tensor* t : {&args.k, &args.v}) *t = memory.normal(blocks, runtime::shape_of(*t));
    }
    if (!on_gpu() && memory.chance(0.2)) choose_keys(memory, args, memory.pick(1, 90));
    const reference::Index row = any_row(memory, args.q);
    const attnc_tensor out = one_row(args.out, row[0], row[1], row[2]);
    options.threads = 1;
    run(args, options);
    const std::vector<double> clean = values_of(out);

    spoil_around(memory, args, row, memory.pick({kNaN, kInfinity, -kInfinity}));
    options.threads = 3;
    ASSERT_TRUE(matches_reference(args)) << "seed " << seed;
    // A GPU repairs a tile with another kernel, which rounds differently.
    ASSERT_TRUE(on_gpu() || values_of(out) == clean) << "seed " << seed;
  }
}

TEST_P(Hidden, AVisibleKeyWhoseWeightIs0StillGivesNaN) {
  for (const int64_t rows : {2, 40}) {
    AttentionArgs args = make({.q = rows, .kv = 3});
    args.mask = memory.poisoned(ATTNC_F32, {1, 1, rows, 3});
    fill(args.mask, 0);
    fill(slice(args.mask, 3, 1, 1),
         [](int64_t, int64_t, int64_t i, int64_t) { return i % 2 ? -1e9 : -kInfinity; });
    fill(slice(args.v, 2, 1, 1), kNaN);
    EXPECT_TRUE(matches_reference(args));
    EXPECT_THAT(values_of(slice(args.out, 2, 1, 1)), testing::Each(testing::IsNan()));
  }
}

TEST_P(Hidden, PairsAddNothingToAnyGradient) {
  for (uint32_t seed = 0; seed < seeds(on_gpu() ? 8 : 60); ++seed) {
    memory = Memory(seed);
    AttentionArgs args = random_args(memory, type);
    if (args.k.dtype == ATTNC_I8) continue;
    args.dropout = memory.pick({0.0, 0.0, 0.3});
    GradientArgs g = make_gradients(memory, args);
    for (attnc_tensor* optional : {&g.d_q, &g.d_k, &g.d_v}) {
      if (memory.chance(0.25)) *optional = {};
    }
    const reference::Index row = any_row(memory, args.q);
    if (const int64_t kind = memory.pick(0, 3); kind < 2) {
      spoil(memory, one_row(kind == 0 ? args.q : g.d_out, row[0], row[1], row[2]), kNaN);
    } else {
      spoil_around(memory, args, row, kNaN);
    }
    ASSERT_TRUE(matches_reference(args, g)) << "seed " << seed;
  }
}

// The largest value is finite, but its product with d_out is not.
TEST_P(Hidden, PaddingDoesNotChangeTheGradients) {
  const auto is_padding = [](int64_t token) { return token % 23 < 3; };
  for (const attnc_dtype stored : {ATTNC_F32, ATTNC_BF16}) {
    AttentionArgs args = make({.heads = 2, .kv_heads = 1, .q = 70, .dim = 32, .type = stored});
    args.mask = memory.poisoned(ATTNC_F32, {1, 1, 70, 70});
    fill(args.mask, [&](int64_t, int64_t, int64_t i, int64_t j) {
      return is_padding(i) || is_padding(j) ? -kInfinity : 0;
    });
    const GradientArgs g = make_gradients(memory, args);
    const auto results = [&] {
      return std::array{values_of(args.out), values_of(g.d_q), values_of(g.d_k), values_of(g.d_v),
                        values_of(g.d_mask)};
    };
    ASSERT_TRUE(matches_reference(args, g));
    const auto clean = results();
    for (const double value : {double{runtime::largest_finite(args.v.dtype)}, -kInfinity, kNaN}) {
      for (int64_t token = 0; token < 70; ++token) {
        for (const attnc_tensor& t : {args.q, args.k, args.v, g.d_out}) {
          if (is_padding(token)) fill(slice(t, 2, token, 1), value);
        }
      }
      EXPECT_TRUE(matches_reference(args, g)) << value;
      EXPECT_TRUE(on_gpu() || results() == clean) << value;
    }
  }
}

}  // namespace
}  // namespace attnc::test
