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

}  // namespace attnc::dsl
