// Microbenchmarks of single kernels on hot data, for work on one schedule at a time.
#include <benchmark/benchmark.h>

#include <attnc/attnc.hpp>
#include <random>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/cpu/dispatch.h"

namespace attnc {
namespace {

using runtime::call;
using runtime::i32;

/// One tile of the stock prefill schedule for a head dimension, with random operands.
struct Tile {
  explicit Tile(int64_t head_dim)
      : dim(i32(head_dim)),
        products(*runtime::Selection(backend, {ATTNC_F32, ATTNC_F32, dim, dim}).prefill) {
    std::minstd_rand random(dim);
    for (float& x : memory) x = std::normal_distribution<float>()(random);
  }

  float* take(int64_t count) { return arena.take<float>(count); }
  void count(benchmark::State& state, const char* unit, double per_pair) const {
    state.counters[unit] = {per_pair * rows * keys, benchmark::Counter::kIsIterationInvariantRate};
  }

  runtime::Backend backend{nullptr};
  int32_t dim;
  abi::Products products;
  int32_t rows = products.blocking.tile_rows, keys = products.blocking.key_block;
  int32_t vectors = keys / backend.kernels->lanes;
  std::vector<float> memory = std::vector<float>(1 << 20);
  runtime::Arena arena{memory.data()};
  float* scores = take(int64_t{rows} * abi::kScoreStride);
};

void score(benchmark::State& state) {
  Tile t(state.range(0));
  const abi::ScoreArgs args = {.queries = t.take(int64_t{t.rows} * abi::odd_lines(t.dim)),
                               .keys = {t.take(int64_t{t.keys} * t.dim)},
                               .scores = t.scores,
                               .rows = t.rows,
                               .vectors = t.vectors,
                               .dim = t.dim};
  while (state.KeepRunning()) call(t.products.score, args);
  t.count(state, "FLOP", 2.0 * t.dim);
}

void weighted_sum(benchmark::State& state) {
  Tile t(state.range(0));
  float* const rescale = t.take(t.rows);
  std::fill_n(rescale, t.rows, 0.5f);
  const abi::Operand values = {.staged = t.take(int64_t{t.keys} * abi::odd_lines(t.dim))};
  const abi::WeightedSumArgs args = {t.scores, nullptr, values,
                                     {},       rescale, t.take(int64_t{t.rows} * t.dim),
                                     t.rows,   t.keys,  t.dim};
  while (state.KeepRunning()) call(t.products.weighted_sum, args);
  t.count(state, "FLOP", 2.0 * t.dim);
}

void softmax(benchmark::State& state) {
  Tile t(state.range(0));
  const abi::SoftmaxArgs args = {t.scores,       t.take(t.rows), t.take(t.rows), t.take(t.rows),
                                 t.take(t.rows), t.rows,         t.vectors};
  while (state.KeepRunning()) call(t.backend.kernels->steps.softmax[abi::Arithmetic::f32], args);
  t.count(state, "scores", 1);
}

/// Validation, planning and dispatch, with next to no arithmetic.
void smallest_call(benchmark::State& state) {
  const std::vector<float> x(32, 1.0f);
  std::vector<float> y(32);
  AttentionArgs args;
  args.q = args.k = args.v = attnc_bhsd(x.data(), ATTNC_F32, 1, 1, 1, 32);
  args.out = attnc_bhsd(y.data(), ATTNC_F32, 1, 1, 1, 32);
  while (state.KeepRunning()) attention(args);
}

BENCHMARK(score)->RangeMultiplier(2)->Range(32, 256);
BENCHMARK(weighted_sum)->RangeMultiplier(2)->Range(32, 256);
BENCHMARK(softmax)->Arg(64);
BENCHMARK(smallest_call);

}  // namespace
}  // namespace attnc
