// Gates, pruning, contributions and statistics.
#include <cmath>

#include "runtime/base/range.h"
#include "tests/support/layers.h"
#include "tools/reference/elements.h"
#include "tools/reference/layer.h"

namespace attnc::test {
namespace {

using runtime::i32;
using testing::HasSubstr;

ATTNC_ON(Heads, ATTNC_CPUS);

/// A layer with groups of up to four, random gates, and a mask for each head.
struct Gated {
  explicit Gated(Memory& m)
      : kv_heads(m.pick(1, 3)),
        config(make_config(m, m.pick(20, 70), kv_heads * m.pick(1, 4), kv_heads, m.pick({10, 32}))),
        args(make_call(m, config, 2, m.pick({1, 5, 40}))) {
    config.qkv_bias = matrix(m, ATTNC_F32, 1, config.qkv_weight.rows);
    config.proj_bias = matrix(m, ATTNC_F32, 1, config.proj_weight.rows);
    config.rotary = m.pick({ATTNC_ROTARY_NONE, ATTNC_ROTARY_INTERLEAVED});
    for (int32_t head = 0; head < config.heads; ++head) {
      gates.push_back(m.pick({0.0f, 0.0f, 1.0f, 1.0f, -0.5f}));
      if (gates.back() == 0) closed.push_back(head);
    }
    config.gates = gates.data();
    args.mask = m.normal(ATTNC_F32, {1, config.heads, args.length, args.length});
  }

  int64_t size() const { return args.batch * args.length * config.proj_weight.rows; }

  int64_t kv_heads;
  LayerConfig config;
  LayerArgs args;
  std::vector<float> gates;
  std::vector<int32_t> closed;
};

TEST_P(Heads, GatesMatchTheReferenceAndPruningEqualsThem) {
  int all_closed = 0;
  for (uint32_t seed = 0; seed < 60; ++seed) {
    memory = Memory(seed);
    const Gated g(memory);
    Layer(g.config, options).run(g.args);
    ASSERT_LE(reference::compare_layer(g.config, g.args).relative(), 1e-5) << "seed " << seed;
    if (std::ssize(g.closed) == g.config.heads) {
      ++all_closed;
      continue;
    }
    const std::vector<float> expected(g.args.y, g.args.y + g.size());
    std::fill_n(g.args.y, g.size(), NAN);
    // In two steps, since heads must keep their numbers.
    const auto middle = g.closed.begin() + (std::ssize(g.closed) / 2);
    const Pruned once(g.config, {middle, g.closed.end()});
    const Pruned twice(once.config(), {g.closed.begin(), middle});
    Layer(twice.config(), options).run(g.args);
    ASSERT_EQ(std::vector(g.args.y, g.args.y + g.size()), expected) << "seed " << seed;
  }
  EXPECT_GT(all_closed, 0);
}

TEST_P(Heads, ALayerWithEveryGateClosedReadsNoMask) {
  Gated g(memory);
  const std::vector<float> closed(g.config.heads);
  g.config.gates = closed.data();
  g.args.mask = attnc_bhsd(nullptr, ATTNC_F32, 1, 1, 1, 1);
  Layer(g.config, options).run(g.args);
  EXPECT_LE(reference::compare_layer(g.config, g.args).relative(), 1e-5);
}

TEST_P(Heads, EachContributionIsItsHeadAloneAndTheySum) {
  for (uint32_t seed = 0; seed < seeds(12); ++seed) {
    memory = Memory(seed);
    Gated g(memory);
    const int64_t width = g.config.proj_weight.rows;
    const attnc_tensor parts =
        memory.poisoned(ATTNC_F32, {1, g.size() / width, g.config.heads, width});
    g.args.contributions = static_cast<float*>(parts.data);
    Layer(g.config, options).run(g.args);
    reference::Distance sum;
    for (int64_t n = 0; n < g.size(); ++n) {
      double total = reference::load(g.config.proj_bias.data, ATTNC_F32, n % width);
      for (int64_t h = 0; h < g.config.heads; ++h)
        total += reference::at(parts, 0, n / width, h, n % width);
      sum.add(g.args.y[n], total);
    }
    ASSERT_LE(sum.relative(), 1e-5) << "seed " << seed;

    const int64_t last = g.config.heads - 1;
    std::fill_n(g.gates.begin(), last, 0.0f);
    g.config.proj_bias = {};
    for (int64_t n = 0; n < g.size(); ++n)
      g.args.y[n] = static_cast<float>(reference::at(parts, 0, n / width, last, n % width));
    ASSERT_LE(reference::compare_layer(g.config, g.args).relative(), 1e-5) << "seed " << seed;
  }
}

TEST_P(Heads, AGatedLayerStepsThroughACache) {
  for (uint32_t seed = 0; seed < seeds(20); ++seed) {
    memory = Memory(seed);
    const Gated g(memory);
    const Layer layer(g.config, options);
    const LayerArgs full = make_call(memory, g.config, 1, 9);
    Cache cache(layer, 1, 9);
    for (int64_t token = 0; token < 9; ++token) {
      LayerArgs step = full;
      step.length = 1;
      step.x += token * g.config.proj_weight.rows;
      step.y += token * g.config.proj_weight.rows;
      step.cache = cache.get();
      layer.run(step);
    }
    ASSERT_LE(reference::compare_layer(g.config, full).relative(), 1e-5) << "seed " << seed;
  }
}

/// Of the entropy, the distance, and the weights on two keys a query.
std::array<reference::Distance, 3> errors_of(const AttentionArgs& args,
                                             const StatisticsArgs& wanted) {
  std::array<reference::Distance, 3> errors;
  for_each_index(wanted.entropy.shape, [&](int64_t b, int64_t h, int64_t i, int64_t) {
    const std::vector<double> p = reference::attend(args, {}, b, h, i).weights;
    const int64_t offset = args.has_q_offset ? args.q_offset : std::ssize(p) - args.q.shape[2];
    const int64_t position = i + (args.q_offsets ? args.q_offsets[b] : offset);
    double entropy = 0;
    double distance = 0;
    for (int64_t j = 0; j < std::ssize(p); ++j) {
      entropy -= p[j] == 0 ? 0 : p[j] * std::log(p[j]);
      distance += p[j] * static_cast<double>(std::abs(position - j));
    }
    errors[0].add(reference::at(wanted.entropy, b, h, i, 0), entropy);
    errors[1].add(reference::at(wanted.distance, b, h, i, 0), distance);
    for (int64_t n = 0; n < 2; ++n) {
      const int32_t key = wanted.keys[(((b * args.q.shape[2]) + i) * 2) + n];
      errors[2].add(reference::at(wanted.key_weights, b, h, i, n),
                    key >= 0 && key < std::ssize(p) ? p[key] : 0);
    }
  });
  return errors;
}

TEST_P(Heads, StatisticsMatchTheReference) {
  for (uint32_t seed = 0; seed < seeds(60); ++seed) {
    memory = Memory(seed);
    const AttentionArgs args = random_args(memory);
    const auto [batch, heads, length, dim] = args.q.shape;
    std::vector<int32_t> keys(batch * length * 2);
    for (int32_t& key : keys) key = i32(memory.pick(-2, args.k.shape[2] + 2));
    StatisticsArgs wanted;
    wanted.entropy = memory.poisoned(ATTNC_F32, {batch, heads, length, 1}, Layout::bshd);
    wanted.distance = memory.poisoned(ATTNC_F32, {batch, heads, length, 1});
    wanted.key_weights = memory.poisoned(ATTNC_F32, {batch, heads, length, 2}, Layout::padded);
    wanted.keys = memory.copy(keys);
    attention_statistics(args, wanted, options);

    for (const auto& error : errors_of(args, wanted))
      ASSERT_LE(error.relative(), 1e-5) << "seed " << seed;
    ASSERT_EQ(memory.stray_writes(wanted.key_weights), 0);
  }
}

TEST(HeadValidation, PruningShrinksTheWeightsAndDropsUnreadKeyHeads) {
  Memory memory;
  const LayerConfig config = make_config(memory, 16, 4, 2, 8);
  EXPECT_EQ(Pruned(config, {1}).config().qkv_weight.rows, (3 + 4) * 8);
  EXPECT_EQ(Pruned(config, {1, 0}).config().qkv_weight.rows, (2 + 2) * 8);
  EXPECT_EQ(Pruned(config, {1, 0}).config().proj_weight.columns, 2 * 8);
}

TEST(HeadValidation, BadListsAreNamed) {
  Memory memory;
  LayerConfig config = make_config(memory, 16, 2, 2, 8);
  const auto error_with = [](const LayerConfig& from, const std::vector<int32_t>& heads) {
    attnc_pruned* pruned = nullptr;
    return error_of(attnc_prune(&from, heads.data(), std::ssize(heads), &pruned));
  };
  EXPECT_THAT(error_with(config, {2}), HasSubstr("head 2, but the heads are 0 to 1"));
  EXPECT_THAT(error_with(config, {-1}), HasSubstr("head -1"));
  EXPECT_THAT(error_with(config, {1, 1}), HasSubstr("head 1 twice"));
  EXPECT_THAT(error_with(config, {1, 0}), HasSubstr("every head"));
  EXPECT_THAT(error_with(Pruned(config, {0}).config(), {0}), HasSubstr("already pruned"));
  config.gates = memory.copy<float>({1, NAN});
  EXPECT_THAT(error_with(config, {}), HasSubstr("gates[1] is nan"));
  config.kept_heads = memory.copy<int32_t>({1, 0});
  config.kept_count = 2;
  EXPECT_THAT(error_with(config, {}), HasSubstr("ascending"));

  const AttentionArgs args = make_args(memory, {.q = 3});
  StatisticsArgs wanted;
  wanted.key_weights = memory.poisoned(ATTNC_F32, {1, 1, 3, 1});
  EXPECT_THAT(error_of(attnc_attention_statistics(&args, &wanted, nullptr)),
              HasSubstr("go together"));
  wanted.entropy = memory.poisoned(ATTNC_F32, {1, 1, 2, 1});
  EXPECT_THAT(error_of(attnc_attention_statistics(&args, &wanted, nullptr)),
              HasSubstr("entropy has shape"));
}

}  // namespace
}  // namespace attnc::test
