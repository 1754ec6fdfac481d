#include "dsl/algorithm/dropout.h"

#include <cstdint>

#include "dsl/scalar/lowering.h"

namespace attnc::dsl {
namespace {

/// The finaliser of MurmurHash3: each bit of the input flips half of the output.
Expr avalanche(Lets& lets, Expr x) {
  const auto fold = [&](const Expr& value, int shift) {
    const Expr named = lets.bind(value);
    return named ^ (named >> shift);
  };
  x = fold(x, 16) * Expr(uint32_t{0x85EBCA6B});
  x = fold(x, 13) * Expr(uint32_t{0xC2B2AE35});
  return fold(x, 16);
}

}  // namespace

Func Dropout::operator()(const Func& weights) const {
  const Var i("i");
  const Var j("j");
  Lets lets;
  const Expr key = Halide::cast<uint32_t>(first_key + j);
  const Expr hash = avalanche(lets, avalanche(lets, key ^ stream(0, i)) + stream(1, i));
  const Expr is_kept = lets.around(Halide::cast<int32_t>(hash >> 1) > threshold);
  Func kept("kept");
  kept(j, i) = Halide::strict_float(weights(j, i) * select(is_kept, factor, 0.0f));
  return kept;
}

// This is SplitMix64's step and finaliser, once for each coordinate.
Expr stream_of(const Expr& seed, const Expr& sequence, const Expr& head, const Expr& position) {
  Lets lets;
  const auto fold = [&](const Expr& value, int shift) {
    const Expr named = lets.bind(value);
    return named ^ (named >> shift);
  };
  Expr z = seed;
  for (const Expr& coordinate : {Expr(0), sequence, head, position}) {
    z += Halide::cast<uint64_t>(Halide::cast<int64_t>(coordinate) + 1) *
         Expr(uint64_t{0x9E3779B97F4A7C15});
    z = fold(z, 30) * Expr(uint64_t{0xBF58476D1CE4E5B9});
    z = fold(z, 27) * Expr(uint64_t{0x94D049BB133111EB});
    z = fold(z, 31);
  }
  return lets.around(z);
}

}  // namespace attnc::dsl
