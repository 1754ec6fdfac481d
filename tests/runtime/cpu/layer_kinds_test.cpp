// Self, cross and latent layers with every option, whole and through their caches.
#include <array>
#include <cmath>

#include "runtime/base/range.h"
#include "runtime/call/layer/roles.h"
#include "tests/support/allocations.h"
#include "tests/support/layers.h"
#include "tools/reference/layer.h"

namespace attnc::test {
namespace {

using runtime::i32;
using runtime::Range;
using testing::HasSubstr;

ATTNC_ON(LayerKinds, ATTNC_CPUS, "cuda");
ATTNC_ON(CpuLayerKinds, ATTNC_CPUS, ATTNC_SCHEDULES);
ATTNC_ON(NarrowLayerKinds, ATTNC_NARROW);

enum class LayerKind : uint8_t { self, cross, latent };

const float* some_floats(Memory& m, int64_t count) {
  return static_cast<const float*>(m.normal(ATTNC_F32, {1, 1, 1, count}).data);
}

/// A layer in which each option is on about half the time.
struct AnyLayer {
  AnyLayer(Memory& m, LayerKind kind) : m(m), type(m.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16})) {
    const int64_t d_model = m.pick(9, 40);
    const int64_t kv_heads = m.pick(1, 3);
    c.heads = kv_heads * m.pick({1, 2, 7});
    const int64_t value_dim =
        kind == LayerKind::latent ? add_latent(d_model) : add_inputs(kind, d_model, kv_heads);
    project(c.proj_weight, c.proj_bias, d_model, c.heads * value_dim);
    if (m.chance(0.5)) project(c.gate_weight, c.gate_bias, c.heads * value_dim, d_model);
    if (c.q_norm || c.k_norm || c.kv_down_norm) c.norm_epsilon = m.pick({0.0f, 0.1f});
    c.softcap = m.pick({0.0f, 1.5f});
    c.sinks = maybe_floats(c.heads);
    for (int64_t head = 0; head < c.heads; ++head)
      gates.push_back(head == 0 ? 0.5f : m.pick({0.0f, 1.0f, 1.0f}));
    c.gates = gates.data();
    if (kind == LayerKind::cross) return;
    c.alibi_slopes = maybe_floats(c.heads);
    c.rotary = m.pick({ATTNC_ROTARY_NONE, ATTNC_ROTARY_HALVES, ATTNC_ROTARY_INTERLEAVED});
    if (c.rotary != ATTNC_ROTARY_NONE) c.rotary_dim = m.pick({0, 4});
    if (m.chance(0.5)) return;
    c.has_window = 1;
    c.window_left = m.pick(0, 20);
    c.window_right = -1;
  }

  /// Adds some of the steps that CUDA lacks.
  void add_cpu_steps() {
    if (!c.cross && m.chance(0.7)) {
      c.distance_count = m.pick({1, 3, 21, 601});
      c.distance_bias = some_floats(m, c.heads * c.distance_count);
    }
    if (c.kv_down_weight.data) return;
    c.norm_across_heads = m.pick({0, 1});
    if (c.norm_across_heads) {
      std::ranges::replace(gates, 0.0f, 2.0f);
      c.q_norm = some_floats(m, c.heads * c.head_dim);
      c.k_norm = maybe_floats(c.kv_heads * c.head_dim);
    }
    c.v_norm = maybe_floats(c.head_dim * (c.norm_across_heads ? c.kv_heads : 1));
  }

  const float* maybe_floats(int64_t count) const {
    return m.chance(0.5) ? some_floats(m, count) : nullptr;
  }

  void project(attnc_matrix& weight, attnc_matrix& bias, int64_t rows, int64_t columns) const {
    weight = matrix(m, type, rows, columns);
    if (m.chance(0.5)) bias = matrix(m, m.pick({ATTNC_F32, ATTNC_BF16}), 1, rows);
  }

  int64_t add_inputs(LayerKind kind, int64_t d_model, int64_t kv_heads) {
    c.kv_heads = kv_heads;
    c.head_dim = m.pick({6, 32, 42});
    c.cross = kind == LayerKind::cross ? 1 : 0;
    c.q_norm = maybe_floats(c.head_dim);
    c.k_norm = maybe_floats(c.head_dim);
    if (!c.cross && m.chance(0.3)) {
      project(c.qkv_weight, c.qkv_bias, (c.heads + (2 * kv_heads)) * c.head_dim, d_model);
      return c.head_dim;
    }
    const int64_t source = c.cross ? m.pick(5, 50) : d_model;
    project(c.q_weight, c.q_bias, c.heads * c.head_dim, d_model);
    project(c.k_weight, c.k_bias, kv_heads * c.head_dim, source);
    project(c.v_weight, c.v_bias, kv_heads * c.head_dim, source);
    return c.head_dim;
  }

  int64_t add_latent(int64_t d_model) {
    const int64_t own = m.pick(3, 20);
    const int64_t shared = m.pick({4, 10});
    const int64_t rank = m.pick(5, 40);
    const int64_t value_dim = m.pick(3, 20);
    const int64_t q_rank = m.pick({0, 7, 48});
    c.head_dim = own + shared;
    project(c.kv_down_weight, c.kv_down_bias, rank + shared, d_model);
    c.kv_down_norm = maybe_floats(rank);
    c.kv_up_weight = matrix(m, type, c.heads * (own + value_dim), rank);
    project(c.q_weight, c.q_bias, c.heads * c.head_dim, q_rank > 0 ? q_rank : d_model);
    if (q_rank == 0) return value_dim;
    project(c.q_down_weight, c.q_down_bias, q_rank, d_model);
    c.q_down_norm = maybe_floats(q_rank);
    return value_dim;
  }

  LayerArgs call(int64_t batch, int64_t length, attnc_dtype x_type = ATTNC_F32) const {
    LayerArgs args = make_call(m, c, batch, length, x_type);
    if (!c.cross) return args;
    args.context_length = m.pick(1, 50);
    args.context = m.normal(x_type, {1, batch, args.context_length, c.k_weight.columns}).data;
    return args;
  }

  std::vector<float> output_of(const LayerArgs& args) const {
    return {args.y, args.y + ((args.starts ? 1 : args.batch) * args.length * c.proj_weight.rows)};
  }

  Memory& m;
  attnc_dtype type;
  LayerConfig c;
  std::vector<float> gates;
};

/// CUDA has no latent layers.
LayerKind kind_for(uint32_t seed, bool on_gpu = false) {
  return static_cast<LayerKind>(seed % (on_gpu ? 2 : 3));
}

TEST_P(LayerKinds, MatchTheReference) {
  for (uint32_t seed = 0; seed < (on_gpu() ? 40U : 90U); ++seed) {
    memory = Memory(seed);
    AnyLayer a(memory, kind_for(seed, on_gpu()));
    a.c.bidirectional = memory.pick({0, 0, 1});
    const attnc_dtype type = memory.pick({ATTNC_F32, ATTNC_F32, ATTNC_F16});
    LayerArgs args = a.call(2, memory.pick({1, 4, 30}), type);
    args.causal = a.c.cross ? 0 : memory.pick({0, 1});
    std::vector<int32_t> positions(2 * args.length);
    for (int32_t& position : positions) position = i32(memory.pick(0, 100000));
    if (a.c.rotary != ATTNC_ROTARY_NONE && memory.chance(0.5))
      args.positions = memory.copy(positions);
    const Layer layer(a.c, options);
    layer.run(args);
    wait_for_gpu();
    ASSERT_LE(reference::compare_layer(a.c, args).relative(), type == ATTNC_F32 ? 1e-5 : 1e-3)
        << "seed " << seed;
  }
}

TEST_P(NarrowLayerKinds, MatchTheReference) {
  for (uint32_t seed = 0; seed < 30; ++seed) {
    memory = Memory(seed);
    const AnyLayer a(memory, kind_for(seed));
    const LayerArgs args = a.call(2, memory.pick({3, 30}), memory.pick({ATTNC_F32, ATTNC_BF16}));
    Layer(a.c, options).run(args);
    ASSERT_LE(reference::compare_layer(a.c, args).relative(), 2 * bound(args.dtype))
        << "seed " << seed;
  }
}

/// Runs the tokens of `whole` in ragged steps. `run` gets each step, without its cache.
template <class RunStep>
void run_in_steps(Memory& m, const AnyLayer& a, const LayerArgs& whole, RunStep run) {
  const int64_t width = a.c.proj_weight.rows;
  std::vector<int64_t> done(whole.batch);
  for (bool first = true; std::ranges::min(done) < whole.length; first = false) {
    std::vector<int32_t> starts = {0};
    std::vector<float> x;
    for (int64_t b = 0; b < whole.batch; ++b) {
      const int64_t more = std::min<int64_t>(m.pick({0, 1, 1, 3, 25}), whole.length - done[b]);
      const float* const from = whole.x + (((b * whole.length) + done[b]) * width);
      x.insert(x.end(), from, from + (more * width));
      starts.push_back(i32(starts.back() + more));
    }
    LayerArgs step = whole;
    step.x = step.y = m.copy(x);
    step.length = starts.back();
    step.starts = m.copy(starts);
    if (!first) {
      step.context = nullptr;
      step.context_length = 0;
    }
    run(step);
    wait_for_gpu();
    for (int64_t b = 0; b < whole.batch; ++b) {
      std::copy(step.y + (starts[b] * width), step.y + (starts[b + 1] * width),
                whole.y + (((b * whole.length) + done[b]) * width));
      done[b] += starts[b + 1] - starts[b];
    }
  }
}

TEST_P(LayerKinds, StepsThroughABoundedCacheThatIsSavedAndReorderedMatchTheReference) {
  for (uint32_t seed = 0; seed < (on_gpu() ? 10U : 60U); ++seed) {
    memory = Memory(seed);
    const AnyLayer a(memory, kind_for(seed, on_gpu()));
    const Layer layer(a.c, options);
    const LayerArgs whole = a.call(3, 45);
    // On CUDA a cache has room for a whole step, and is not saved.
    const int64_t room = on_gpu() ? 25 : memory.pick({1, 2, 9});
    Cache cache(layer, 3, a.c.has_window ? a.c.window_left + room : 50);
    run_in_steps(memory, a, whole, [&](LayerArgs step) {
      step.cache = cache.get();
      layer.run(step);
      cache.reorder({1, 2, 0});
      if (!on_gpu()) {
        std::vector<std::byte> bytes(cache.saved_size());
        cache.save(bytes.data(), bytes.size());
        cache = Cache(bytes.data(), bytes.size(), options);
      }
      cache.reorder({2, 0, 1});
    });
    ASSERT_EQ(cache.length(2), a.c.cross ? whole.context_length : whole.length);
    ASSERT_LE(reference::compare_layer(a.c, whole).relative(), 1e-5) << "seed " << seed;
  }
}

TEST_P(CpuLayerKinds, DistancesAndWiderNormsMatchTheReferenceWholeAndInSteps) {
  for (uint32_t seed = 0; seed < 45; ++seed) {
    memory = Memory(seed);
    AnyLayer a(memory, kind_for(seed));
    a.add_cpu_steps();
    const Layer layer(a.c, options);
    LayerArgs whole = a.call(2, 45);
    Cache cache(layer, 2, a.c.has_window ? a.c.window_left + 2 : 50);
    run_in_steps(memory, a, whole, [&](LayerArgs step) {
      step.cache = cache.get();
      layer.run(step);
    });
    ASSERT_LE(reference::compare_layer(a.c, whole).relative(), 1e-5) << "seed " << seed;

    whole = a.call(1, seed % 15 == 0 ? 300 : 33);
    whole.bidirectional = 1;
    if (!a.c.cross && memory.chance(0.5))
      whole.mask = memory.normal(ATTNC_F32, {1, 1, memory.pick({1L, whole.length}), whole.length});
    if (whole.mask.shape[2] > 1) fill(slice(whole.mask, 2, 5, 1), -kInfinity);
    layer.run(whole);
    ASSERT_LE(reference::compare_layer(a.c, whole).relative(), 1e-5) << "seed " << seed;
  }
}

/// Returns a layer like the one given, but without its keys and values.
LayerConfig borrowing(LayerConfig c) {
  c.borrows_cache = 1;
  c.k_weight = c.v_weight = c.k_bias = c.v_bias = {};
  c.k_norm = nullptr;
  if (!c.q_norm) c.norm_epsilon = 0;
  return c;
}

TEST_P(CpuLayerKinds, ABorrowerIsALayerWithTheLendersKeysAndValues) {
  for (uint32_t seed = 0; seed < 30; ++seed) {
    memory = Memory(seed);
    AnyLayer a(memory, LayerKind::self);
    if (a.c.qkv_weight.data) continue;
    const Layer lender(a.c, options);
    a.project(a.c.q_weight, a.c.q_bias, a.c.q_weight.rows, a.c.q_weight.columns);
    const Layer borrower(borrowing(a.c), options);
    const LayerArgs whole = a.call(2, 45);
    Cache cache(lender, 2, a.c.has_window ? a.c.window_left + 25 : 45);
    run_in_steps(memory, a, whole, [&](LayerArgs step) {
      step.cache = cache.get();
      LayerArgs first = step;
      first.y = memory.copy(std::vector<float>(step.length * a.c.proj_weight.rows));
      lender.run(first);
      borrower.run(step);
    });
    ASSERT_EQ(cache.length(1), whole.length);
    ASSERT_LE(reference::compare_layer(a.c, whole).relative(), 1e-5) << "seed " << seed;
  }
}

/// A padded call, and the same call with a mask in place of its padding.
struct PaddedCall {
  PaddedCall(Memory& m, const AnyLayer& a, int64_t length)
      : masked(a.call(3, length)),
        padded(masked),
        keys(a.c.cross ? masked.context_length : length) {
    std::vector<int32_t> padding;
    std::vector<float> mask;
    for (int64_t b = 0; b < masked.batch; ++b) {
      const int64_t before = m.chance(0.5) ? m.pick(0, keys) : 0;
      real.push_back({before, m.pick(before, keys)});
      padding.insert(padding.end(), {i32(before), i32(keys - real[b].end)});
      for (int64_t j = 0; j < keys; ++j) mask.push_back(is_real(b, j) ? 0 : -INFINITY);
    }
    masked.mask = attnc_bhsd(m.copy(mask), ATTNC_F32, masked.batch, 1, 1, keys);
    padded.padding = m.copy(padding);
  }

  bool is_real(int64_t b, int64_t j) const { return j >= real[b].begin && j < real[b].end; }

  LayerArgs masked, padded;
  int64_t keys;
  std::vector<Range> real;
};

void expect_padding_is_a_mask(Memory& m, LayerKind kind, const Options& options, double bound) {
  AnyLayer a(m, kind);
  if (m.chance(0.3)) a.add_cpu_steps();
  a.c.bidirectional = m.pick({0, 1});
  PaddedCall call(m, a, m.pick({1, 4, 40}));
  std::vector<int32_t> positions(3 * call.keys);
  for (int32_t& position : positions) position = i32(m.pick(0, 1000));
  if (a.c.rotary != ATTNC_ROTARY_NONE && m.chance(0.5))
    call.masked.positions = call.padded.positions = m.copy(positions);
  const Layer layer(a.c, options);
  Cache cache(layer, 3, 60);
  if (m.chance(0.5)) call.padded.cache = cache.get();
  layer.run(call.padded);
  ASSERT_LE(reference::compare_layer(a.c, call.masked).relative(), bound);
  EXPECT_EQ(cache.length(1), call.padded.cache ? call.real[1].size() : 0);
  if (a.c.cross) return;

  // Skipping changes only the padded rows, and does not read them.
  const std::vector<float> whole = a.output_of(call.padded);
  std::vector<float> x(call.padded.x, call.padded.x + whole.size());
  const int64_t width = a.c.proj_weight.rows;
  const auto is_real = [&](int64_t n) {
    return call.is_real(n / width / call.keys, n / width % call.keys);
  };
  for (int64_t n = 0; n < std::ssize(x); ++n) x[n] = is_real(n) ? x[n] : NAN;
  for (int64_t b = 0; b < 3; ++b) cache.truncate(b, 0);
  call.padded.x = call.padded.y = m.copy(x);
  call.padded.skip_padding = 1;
  layer.run(call.padded);
  for (int64_t n = 0; n < std::ssize(x); ++n)
    ASSERT_NEAR(call.padded.y[n], is_real(n) ? whole[n] : 0, is_real(n) ? 10 * bound : 0) << n;
}

TEST_P(CpuLayerKinds, PaddingIsAMaskOfKeys) {
  for (uint32_t seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    memory = Memory(seed);
    ASSERT_NO_FATAL_FAILURE(expect_padding_is_a_mask(memory, kind_for(seed), options, 1e-5));
  }
}

TEST_P(NarrowLayerKinds, PaddingIsAMaskOfKeys) {
  for (uint32_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    memory = Memory(seed);
    expect_padding_is_a_mask(memory, kind_for(seed), options, 2 * bound(ATTNC_F32));
  }
}

TEST_P(CpuLayerKinds, GivenAnglesTurnAsTheirPositionsDo) {
  LayerConfig config = make_config(memory, 24, 4, 2, 8);
  config.rotary = ATTNC_ROTARY_HALVES;
  config.rotary_base = 81;
  LayerArgs args = make_call(memory, config, 2, 5);
  const std::vector<int32_t> positions = {7, 1, 4, 0, 9, 3, 3, 8, 2, 5};
  std::vector<float> cos;
  std::vector<float> sin;
  for (const int32_t position : positions) {
    for (const double period : {1, 3, 9, 27, 0}) {
      cos.push_back(static_cast<float>(std::cos(position / period)));
      sin.push_back(static_cast<float>(std::sin(position / period)));
    }
  }
  args.rotary_cos = attnc_bhsd(memory.copy(cos), ATTNC_F32, 1, 2, 5, 5);
  args.rotary_sin = attnc_bhsd(memory.copy(sin), ATTNC_F32, 1, 2, 5, 5);
  const Layer layer(config, options);
  layer.run(args);
  args.rotary_sin.shape[3] = 3;
  EXPECT_THAT(error_of(attnc_layer_run(layer.get(), &args, nullptr, 0)), HasSubstr("rotary_sin"));
  args.positions = positions.data();
  EXPECT_LE(reference::compare_layer(config, args).relative(), 1e-5);
}

TEST_P(CpuLayerKinds, ASelectedCacheHoldsTheKeysAndValuesOfItsSources) {
  std::vector<float> weights(96 * 32UL);
  for (size_t row = 0; row < 96; ++row) weights[(row * 32) + (row % 32)] = row < 64 ? 1 : 2;
  LayerConfig config = make_config(memory, 32, 1, 1, 32);
  config.qkv_weight = attnc_dense(weights.data(), ATTNC_F32, 96, 32);
  const Layer layer(config, options);
  for (const attnc_dtype type : {ATTNC_F32, ATTNC_I8, ATTNC_Q8_0}) {
    LayerArgs args = make_call(memory, config, 2, 4);
    const std::array padding = {0, 0, 2, 0};
    Cache cache(layer, 2, 4, type);
    args.cache = cache.get();
    args.padding = padding.data();
    layer.run(args);
    const attnc_tensor k = memory.poisoned(ATTNC_F32, {3, 1, 3, 32});
    const attnc_tensor v = memory.poisoned(ATTNC_F32, {3, 1, 3, 32});
    Cache(cache, {1, 0, 1}, 9).read(k, v);
    const std::array rows = {-1, 6, 7, 1, 2, 3, -1, 6, 7};
    for (int64_t n = 0; n < 9L * 32; ++n) {
      const float key = rows.at(n / 32) < 0 ? 0 : args.x[(rows.at(n / 32) * 32L) + (n % 32)];
      const float error = type == ATTNC_F32 ? 0 : 0.02f;
      ASSERT_NEAR(static_cast<const float*>(k.data)[n], key, error);
      ASSERT_NEAR(static_cast<const float*>(v.data)[n], 2 * key, 2 * error);
    }
    EXPECT_THROW(Cache(cache, {0}, 3), Error);
    EXPECT_THROW(Cache(cache, {2}, 9), Error);
  }
}

TEST(LayerKindsValidation, PaddingMustFitItsSequenceAndItsCache) {
  Memory memory;
  const LayerConfig config = make_config(memory, 16, 2, 2, 8);
  const Layer layer(config);
  Cache cache(layer, 1, 9);
  LayerArgs args = make_call(memory, config, 1, 3);
  args.cache = cache.get();
  const auto error_with = [&](std::array<int32_t, 2> padding) {
    args.padding = padding.data();
    return error_of(attnc_layer_run(layer.get(), &args, nullptr, 0));
  };
  EXPECT_THAT(error_with({2, 2}), HasSubstr("padding[0] is 2 and 2"));
  EXPECT_THAT(error_with({-1, 0}), HasSubstr("padding[0] is -1 and 0"));
  args.padding = nullptr;
  layer.run(args);
  EXPECT_THAT(error_with({1, 0}), HasSubstr("needs skip_padding"));
  EXPECT_EQ(cache.length(0), 3);
}

TEST_P(CpuLayerKinds, ALatentLayerTakesAPagedCache) {
  for (uint32_t seed = 0; seed < 10; ++seed) {
    memory = Memory(seed);
    const AnyLayer a(memory, LayerKind::latent);
    const Layer layer(a.c, options);
    PagedCacheConfig pages;
    pages.pages = 40;
    pages.page_size = 4;
    pages.kv_heads = pages.latent = 1;
    pages.head_dim = a.c.kv_down_weight.rows;
    pages.value_dim = a.c.kv_up_weight.columns;
    pages.dtype = ATTNC_F32;
    pages.has_window = a.c.has_window;
    pages.window_left = a.c.window_left;
    pages.window_right = a.c.window_right;
    PagedCache cache(pages, options);
    const std::vector sequences = {cache.create(), cache.create(), cache.create()};
    const LayerArgs whole = a.call(3, 45);
    run_in_steps(memory, a, whole, [&](LayerArgs step) {
      step.paged_cache = cache.get();
      step.sequences = sequences.data();
      layer.run(step);
    });
    ASSERT_LE(reference::compare_layer(a.c, whole).relative(), 1e-5) << "seed " << seed;
  }
}

TEST_P(CpuLayerKinds, PrunedAndUnpackedWeightsGiveTheSameBits) {
  for (uint32_t seed = 0; seed < 30; ++seed) {
    memory = Memory(seed);
    const AnyLayer a(memory, kind_for(seed));
    const LayerArgs args = a.call(2, 5);
    const Layer layer(a.c, options);
    layer.run(args);
    const std::vector<float> expected = a.output_of(args);

    std::vector<int32_t> closed;
    for (int32_t head = 0; head < a.c.heads; ++head) {
      if (a.gates[head] == 0) closed.push_back(head);
    }
    const Pruned pruned(a.c, closed);
    UnpackedWeights weights;
    LayerConfig unpacked = a.c;
    for (const runtime::MatrixField& field : runtime::kMatrixFields) {
      attnc_matrix& m = unpacked.*field.given;
      if (!m.data) continue;
      const attnc_tensor& t = weights.*field.unpacked = memory.poisoned(
                                  field.is_bias ? ATTNC_F32 : m.dtype, {1, 1, m.rows, m.columns});
      m = attnc_dense(t.data, t.dtype, m.rows, m.columns);
    }
    layer.read_weights(weights);
    for (const LayerConfig& config : {pruned.config(), unpacked}) {
      std::fill_n(args.y, expected.size(), NAN);
      Layer(config, options).run(args);
      ASSERT_EQ(a.output_of(args), expected) << "seed " << seed;
    }
  }
}

TEST(LayerKindsValidation, ASlidCacheRefusesWhatNeedsItsDroppedTokens) {
  Memory memory;
  LayerConfig config = make_config(memory, 16, 2, 2, 8);
  const Layer unbounded(config);
  config.has_window = 1;
  config.window_left = 3;
  const Layer layer(config);
  Cache cache(layer, 1, 6);
  LayerArgs args = make_call(memory, config, 1, 10);
  args.cache = cache.get();
  layer.run(args);
  EXPECT_THAT(error_of(attnc_cache_truncate(cache.get(), 0, 6)), HasSubstr("the least is 7"));
  EXPECT_THAT(error_of(attnc_layer_run(unbounded.get(), &args, nullptr, 0)),
              HasSubstr("narrower window"));
  args.mask = memory.normal(ATTNC_F32, {1, 1, 1, 1});
  EXPECT_THAT(error_of(attnc_layer_run(layer.get(), &args, nullptr, 0)),
              HasSubstr("keep its place"));
  const int32_t source = 1;
  EXPECT_THAT(error_of(attnc_cache_reorder(cache.get(), &source, 1)), HasSubstr("sources[0] is 1"));
  EXPECT_EQ(cache.length(0), 10);
  cache.truncate(0, 7);
  cache.truncate(0, 0);
  args.length = 6;
  layer.run(args);
  EXPECT_EQ(cache.length(0), 6);
}

std::vector<std::byte> saved(const Cache& cache) {
  std::vector<std::byte> bytes(cache.saved_size());
  cache.save(bytes.data(), bytes.size());
  return bytes;
}

/// Repeats a call until it completes. Without an interrupt's countdown, an allocation stops it.
void stop_ever_later(const Layer& layer, const Cache& cache, const LayerArgs& args,
                     int64_t* questions_left) {
  const std::vector<std::byte> before = saved(cache);
  int64_t& countdown = questions_left ? *questions_left : allocations().failing;
  for (int64_t n = 0;; ++n) {
    countdown = n + (questions_left ? 0 : allocations().count);
    const attnc_status status = attnc_layer_run(layer.get(), &args, nullptr, 0);
    allocations().failing = -1;
    if (status == ATTNC_OK) return;
    ASSERT_EQ(status, questions_left ? ATTNC_INTERRUPTED : ATTNC_OUT_OF_MEMORY);
    ASSERT_EQ(saved(cache), before) << "stopped at " << n;
  }
}

TEST(LayerKindsValidation, ACallThatIsStoppedCompletesOrLeavesItsCacheAsItWas) {
  Memory memory;
  LayerConfig sliding = make_config(memory, 16, 2, 2, 8);
  sliding.has_window = 1;
  sliding.window_left = 3;
  LayerConfig cross = make_config(memory, 16, 2, 2, 8);
  cross.cross = 1;
  cross.qkv_weight = {};
  cross.q_weight = cross.k_weight = cross.v_weight = cross.proj_weight;
  int64_t questions_left = 0;
  Options options;
  options.interrupt = {[](void* left) -> int32_t { return --*static_cast<int64_t*>(left) < 0; },
                       &questions_left};
  // These tokens fit, make the cache slide, overflow it, and replace its context.
  for (const auto& [config, tokens] :
       {std::pair{sliding, 1}, {sliding, 2}, {sliding, 9}, {cross, 4}}) {
    for (const bool by_memory : {false, true}) {
      const Layer layer(config, options);
      Cache cache(layer, 1, 6);
      StatisticsArgs statistics;
      statistics.entropy = memory.poisoned(ATTNC_F32, {1, 2, tokens, 1});
      const auto call_of = [&](int64_t length) {
        LayerArgs args = make_call(memory, config, 1, length);
        args.cache = cache.get();
        args.context = config.cross ? args.x : nullptr;
        args.context_length = config.cross ? length : 0;
        return args;
      };
      questions_left = INT64_MAX;
      layer.run(call_of(5));
      LayerArgs args = call_of(tokens);
      if (config.cross) args.statistics = &statistics;
      SCOPED_TRACE(tokens);
      stop_ever_later(layer, cache, args, by_memory ? nullptr : &questions_left);
      EXPECT_EQ(cache.length(0), config.cross ? tokens : 5 + tokens);
    }
  }
}

TEST(LayerKindsValidation, AnOptionThatWouldDoNothingIsRefused) {
  Memory memory;
  const LayerConfig plain = make_config(memory, 16, 2, 2, 8);
  const auto error_with = [&](auto change, attnc_status status = ATTNC_INVALID_ARGUMENT) {
    LayerConfig config = plain;
    change(config);
    attnc_layer* layer = nullptr;
    return error_of(attnc_layer_create(&config, nullptr, &layer), status);
  };
  EXPECT_THAT(error_with([](LayerConfig& c) { c.k_weight = c.proj_weight; }),
              HasSubstr("k_weight is given"));
  EXPECT_THAT(error_with([](LayerConfig& c) { c.cross = 1; }), HasSubstr("q_weight is absent"));
  EXPECT_THAT(error_with([](LayerConfig& c) { c.norm_epsilon = 1; }),
              HasSubstr("nothing is normalised"));
  EXPECT_THAT(error_with([](LayerConfig& c) { c.window_left = 4; }), HasSubstr("has_window is 0"));
  EXPECT_THAT(error_with([](LayerConfig& c) { c.norm_across_heads = 1; }),
              HasSubstr("no head is normalised"));
  const std::vector<float> gates = {0, 1};
  const auto without_a_head = [&](LayerConfig& c) {
    c.norm_across_heads = 1;
    c.k_norm = some_floats(memory, 16);
    c.gates = gates.data();
  };
  EXPECT_THAT(error_with(without_a_head, ATTNC_UNSUPPORTED), HasSubstr("needs every head"));
  EXPECT_THAT(error_with([&](LayerConfig& c) {
                c.distance_bias = some_floats(memory, 8);
                c.distance_count = 4;
              }),
              HasSubstr("an odd number"));
  RotaryScaling scaling;
  scaling.rope_type = ATTNC_ROPE_LINEAR;
  scaling.factor = scaling.beta_fast = 2;
  EXPECT_THAT(error_with([&](LayerConfig& c) {
                c.rotary = ATTNC_ROTARY_HALVES;
                c.rotary_scaling = &scaling;
              }),
              HasSubstr("does not use"));

  const Layer layer(plain);
  LayerArgs args = make_call(memory, plain, 1, 1);
  const int32_t position = 5;
  args.positions = &position;
  EXPECT_THAT(error_of(attnc_layer_run(layer.get(), &args, nullptr, 0)),
              HasSubstr("no rotary embedding"));
  args.positions = nullptr;
  args.context = args.x;
  EXPECT_THAT(error_of(attnc_layer_run(layer.get(), &args, nullptr, 0)),
              HasSubstr("not a cross layer"));
}

}  // namespace
}  // namespace attnc::test
