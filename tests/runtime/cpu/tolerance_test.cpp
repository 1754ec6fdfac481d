// The values that decode leaves out under a tolerance.
#include <cmath>

#include "tests/support/layers.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

ATTNC_ON(Tolerance, ATTNC_CPUS, ATTNC_NARROW);

enum class Spread : uint8_t { flat, peaked, on_the_brink, rising, falling, in_the_middle };

/// Shapes the weights by a mask. On the brink, one key has so much of the total that the rest,
/// which are all alike, sum to about the tolerance.
void spread_weights(Memory& m, AttentionArgs& args, Spread spread) {
  const int64_t keys = args.k.shape[2];
  const double rest = args.tolerance * static_cast<double>(m.pick(5, 30)) / 10;
  const int64_t heavy = m.pick({int64_t{0}, keys / 2, keys - 20});
  args.has_scale = 1;
  args.scale = spread == Spread::peaked ? 0.5f : m.pick({0.0f, 0.02f});
  args.mask = m.poisoned(ATTNC_F32, {1, args.q.shape[1], 1, keys});
  fill(args.mask, [&](auto, int64_t h, auto, int64_t j) -> double {
    const double along = static_cast<double>(j) / static_cast<double>(keys);
    if (h % 4 == 3 && j % 700 > 400) return -kInfinity;
    switch (spread) {
      case Spread::on_the_brink: return j == heavy ? std::log(static_cast<double>(keys) / rest) : 0;
      case Spread::rising: return 25 * along;
      case Spread::falling: return -25 * along;
      case Spread::in_the_middle: return -60 * std::abs(along - 0.5);
      default: return 0;
    }
  });
}

AttentionArgs random_decode(Memory& m, Spread spread, attnc_dtype value_type) {
  Sizes s = {.kv_heads = m.pick(1, 3),
             .q = m.pick({1, 1, 3}),
             .kv = m.pick(1100, m.pick({1500, 4500})),
             .dim = 32,
             .cache = m.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8, ATTNC_Q8_0, ATTNC_Q4_0}),
             .layout = m.pick({Layout::bhsd, Layout::bshd})};
  s.heads = s.kv_heads * m.pick({1, 2, 4});
  AttentionArgs args = make_args(m, s);
  s.cache = value_type;
  const AttentionArgs other = make_args(m, s);
  args.v = other.v;
  args.v_scales = other.v_scales;
  args.tolerance = m.pick({1e-3f, 0.01f, 0.01f, 0.2f, 1.0f});
  args.causal = m.chance(0.5) ? 1 : 0;
  args.has_window = m.chance(0.2) ? 1 : 0;
  args.window_left = args.has_window * m.pick(1030, s.kv);
  if (m.chance(0.3)) args.sinks = static_cast<float*>(m.normal(ATTNC_F32, {1, 1, 1, s.heads}).data);
  spread_weights(m, args, spread);
  return args;
}

std::vector<double> output_under(AttentionArgs args, float tolerance, const Options& options) {
  args.tolerance = tolerance;
  run(args, options);
  return values_of(args.out);
}

// Against values of 1, an output is the sum of the weights that were kept.
TEST_P(Tolerance, NoRowLeavesOutMoreThanItsShare) {
  double most_used = 0;
  for (uint32_t seed = 0; seed < std::max(seeds(48), 18U); ++seed) {
    memory = Memory(seed);
    const AttentionArgs args =
        random_decode(memory, static_cast<Spread>(seed % 6), memory.pick({ATTNC_F32, ATTNC_F16}));
    fill(args.v, 1);
    run(args, options);
    for_each_index(args.lse.shape, [&](auto b, auto h, auto i, auto) {
      const reference::Row row = reference::attend(args, {}, b, h, i);
      const double lost = row.output[0] - reference::at(args.out, b, h, i, 0);
      // Only sinks let a narrow arithmetic's rounding of the scores show.
      const double rounding = args.sinks ? bound(ATTNC_F32) : 1e-5;
      ASSERT_LE(lost, args.tolerance + rounding) << "seed " << seed;
      ASSERT_GE(lost, -rounding) << "seed " << seed;
      ASSERT_NEAR(reference::at(args.lse, b, h, i, 0), row.log_sum_exp,
                  bound(ATTNC_F32) * std::max(std::abs(row.log_sum_exp), 3.0))
          << "seed " << seed;
      if (!args.sinks) most_used = std::max(most_used, lost / args.tolerance);
    });
  }
  EXPECT_GT(most_used, 0.5);
}

TEST_P(Tolerance, KeptValuesOfEveryTypeMeetTheirOwnWeights) {
  for (const attnc_dtype type :
       {ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8, ATTNC_Q8_0, ATTNC_Q4_0}) {
    AttentionArgs args = random_decode(memory, Spread::peaked, type);
    args.tolerance = 1e-4f;
    run(args, options);
    EXPECT_LE(reference::compare(args).output.relative(), 1e-3 + (3 * bound(ATTNC_F32))) << type;
  }
}

TEST_P(Tolerance, ThreadsAndTheBatchChangeNoBit) {
  for (uint32_t seed = 0; seed < std::max(seeds(12), 6U); ++seed) {
    memory = Memory(seed);
    AttentionArgs args = make_args(memory, {.batch = 2,
                                            .heads = 12,
                                            .kv_heads = 4,
                                            .q = 1 + (seed % 2),
                                            .kv = 4500,
                                            .dim = 32,
                                            .cache = memory.pick({ATTNC_F16, ATTNC_Q8_0}),
                                            .layout = Layout::bshd});
    args.tolerance = 0.02f;
    args.kv_lengths = memory.copy<int32_t>({4400, 1700});
    spread_weights(memory, args, static_cast<Spread>(seed % 6));
    options.threads = 1;
    run(args, options);
    const std::vector<double> expected = values_of(slice(args.out, 0, 0, 1));
    for (const int threads : {2, 3, 7}) {
      options.threads = threads;
      if (threads == 3) {
        for (attnc_tensor* t : {&args.q, &args.k, &args.v, &args.out, &args.lse})
          *t = slice(*t, 0, 0, 1);
      }
      run(args, options);
      ASSERT_EQ(values_of(slice(args.out, 0, 0, 1)), expected) << "seed " << seed;
    }
  }
}

TEST_P(Tolerance, HiddenKeysChangeNoBit) {
  for (const Spread spread : {Spread::flat, Spread::peaked}) {
    AttentionArgs args = make_args(memory, {.heads = 2, .kv_heads = 1, .q = 1, .kv = 2500});
    args.tolerance = 0.01f;
    spread_weights(memory, args, spread);
    const auto set_hidden = [&](const attnc_tensor& t, int axis, double value) {
      for (const int64_t key : {3, 1000, 2499}) fill(slice(t, axis, key, 1), value);
    };
    set_hidden(args.mask, 3, -kInfinity);
    const std::vector<double> expected = output_under(args, args.tolerance, options);
    set_hidden(args.k, 2, kNaN);
    set_hidden(args.v, 2, kNaN);
    EXPECT_EQ(output_under(args, args.tolerance, options), expected);
  }
}

TEST_P(Tolerance, ANaNReachesOnlyTheRowsThatSeeIt) {
  AttentionArgs args = make_args(
      memory, {.heads = 2, .kv_heads = 2, .q = 2, .kv = 2500, .dim = 32, .layout = Layout::bshd});
  args.causal = 1;
  args.tolerance = 0.01f;
  spread_weights(memory, args, Spread::rising);
  const std::vector<double> expected = output_under(args, args.tolerance, options);
  fill(slice(slice(args.v, 1, 0, 1), 2, 2499, 1), kNaN);
  const std::vector<double> actual = output_under(args, args.tolerance, options);
  for (size_t n = 0; n < actual.size(); ++n) {
    if (n / 32 == 1) {
      EXPECT_TRUE(std::isnan(actual[n]));
    } else {
      EXPECT_EQ(actual[n], expected[n]);
    }
  }
}

TEST_P(Tolerance, PrefillComputesEverything) {
  AttentionArgs args = make_args(memory, {.q = 17, .kv = 1200, .dim = 32});
  args.tolerance = 0.5f;
  spread_weights(memory, args, Spread::rising);
  EXPECT_EQ(output_under(args, 0.5f, options), output_under(args, 0, options));
}

TEST(ToleranceOfALayer, ComesFromItsCallOrElseItsConfiguration) {
  Memory memory;
  LayerConfig config = make_config(memory, 8, 2, 1, 8);
  config.has_scale = 1;
  config.scale = 2;
  const Layer exact(config);
  config.tolerance = 0.3f;
  const Layer tolerant(config);
  Cache cache(exact, 1, 1201);
  LayerArgs prompt = make_call(memory, config, 1, 1200);
  LayerArgs step = make_call(memory, config, 1, 1);
  prompt.cache = step.cache = cache.get();
  exact.run(prompt);
  const auto output_of = [&](const Layer& layer, float tolerance) {
    cache.truncate(0, 1200);
    step.tolerance = tolerance;
    layer.run(step);
    return std::vector(step.y, step.y + 8);
  };
  EXPECT_NE(output_of(tolerant, 0), output_of(exact, 0));
  EXPECT_EQ(output_of(tolerant, 0), output_of(exact, 0.3f));
  EXPECT_EQ(output_of(tolerant, 0.1f), output_of(exact, 0.1f));
  step.has_tolerance = 1;
  EXPECT_EQ(output_of(tolerant, 0), output_of(exact, 0));
  step.tolerance = 2;
  EXPECT_EQ(error_of(attnc_layer_run(exact.get(), &step, nullptr, 0)),
            "tolerance is 2; it must be from 0 to 1");
}

}  // namespace
}  // namespace attnc::test
