#include "dsl/algorithm/arithmetic.h"

#include <cmath>
#include <cstdint>
#include <limits>

#include "dsl/scalar/lanes.h"
#include "runtime/abi/cpu.h"

namespace attnc::dsl {
namespace {

using Halide::cast;
using Halide::reinterpret;

// In i16 the two share the bits of a block's sum. Weights get more, since they span a wider range
// and are dithered.
constexpr int value_levels(Arithmetic a) { return a == Arithmetic::i8 ? 127 : 1448; }
constexpr int weight_levels(Arithmetic a) { return a == Arithmetic::i8 ? 127 : 5792; }
static_assert(int64_t{abi::kMaxKeyBlock} * value_levels(Arithmetic::i16) *
                      weight_levels(Arithmetic::i16) <=
                  std::numeric_limits<int32_t>::max(),
              "a block's sum of weighted values must fit in i32");

/// The most levels with which `width` products still sum within i32. 46,340 is its square root.
Expr score_levels(Arithmetic arithmetic, const Expr& width) {
  if (arithmetic == Arithmetic::i8) return 127.0f;
  return floor(46340.0f / sqrt(cast<float>(max(width, 2))));
}

/// No partial sum of a dot product exceeds the product of its rows' L2 norms. Rounding adds at most
/// half a level to each element, and so at most 32 to the norm of a block.
constexpr float kLongestRow = 46300;
static_assert(abi::kMaxDepthBlock <= 64 * 64 && kLongestRow + 32 < 46340,
              "a block's sum of a projection must fit in i32");

/// Rounds to the nearest, ties to even, but never from a finite value to infinity. A NaN must be
/// quiet, as any result of arithmetic is.
Expr bf16_bits(const Expr& value) {
  const Expr bits = reinterpret<uint32_t>(value);
  const Expr rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return select(magnitude_bits(value) < 0x7F7F8000, rounded, bits) >> 16;
}

/// Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
Expr nearest(const Expr& value, const Expr& zero_point) {
  return reinterpret<uint32_t>(value + cast<float>((3 << 22) + zero_point));
}

/// Adding 2^15 leaves 8 bits of fraction.
Expr dithered(const Expr& value, const Expr& key) {
  constexpr int kTwoToThe15 = 0x47000000;
  const Expr rounder = reinterpret<float>(dither_of(key) | kTwoToThe15);
  return reinterpret<uint32_t>(value + rounder) >> 8;
}

/// A Hadamard transform of each `group` of components, divided by that so that it cannot overflow.
/// It keeps dot products but for a factor, and spreads the few large components that real queries
/// and keys have, which would otherwise take all of i8's levels.
Func rotated(const Func& rows, int group) {
  const Var x("x");
  const Var row("row");
  Func result("rotated");
  result(x, row) =
      hadamard(strictly(Strict::multiply, rows(x, row), 1.0f / static_cast<float>(group)), group);
  return result;
}

/// A Hadamard transform would gather an offset that all components share into one of them. After
/// these changes of sign, it leaves such an offset evenly spread.
Func flipped(const Func& rows) {
  static_assert(abi::kDepthGroup == 8 * 8);
  const Var x("x");
  const Var row("row");
  const Expr place = x % abi::kDepthGroup;
  Func result("flipped");
  result(x, row) = rows(x, row) * select(popcount(place & (place >> 3)) % 2 == 0, 1.0f, -1.0f);
  return result;
}

}  // namespace

Expr magnitude_bits(const Expr& value) { return reinterpret<uint32_t>(value) & 0x7FFFFFFF; }

Expr dither_of(const Expr& key) {
  constexpr int kGoldenStep = 159;
  return (key * kGoldenStep) & 0xFF;
}

Halide::Type word_type(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::f32 ? Halide::Float(32) : Halide::UInt(32);
}

Halide::Type element_type(Arithmetic arithmetic) {
  return word_type(arithmetic).with_bits(32 / per_word(arithmetic));
}

Expr dot_of_words(Arithmetic arithmetic, const Expr& left, const Expr& right) {
  return arithmetic == Arithmetic::f32 ? left * right : packed_dot(arithmetic, left, right);
}

Operand::Operand(Arithmetic arithmetic, const Func& values, const Grid& grid)
    : values(values), step("step"), elements(values), along(values), across(values) {
  const Var x("x");
  const Var row("row");
  if (!is_integer(arithmetic)) step(row) = 1.0f;
  if (arithmetic == Arithmetic::f32) return;

  Func bits("bits");
  if (is_integer(arithmetic)) {
    peak = {Func("peak"), RDom(0, grid.width, "x")};
    peak.total(row) = cast<uint32_t>(0);
    const Expr value = values(peak.r, row);
    peak.total(row) = max(peak.total(row),
                          grid.of_weights ? reinterpret<uint32_t>(value) : magnitude_bits(value));
    range = Func("range");
    range(row) = at_least(reinterpret<float>(peak.total(row)),
                          grid.levels * std::numeric_limits<float>::min());
    levels = Func("levels");
    if (grid.longest > 0) {
      // The squares of the values themselves could overflow or vanish. An infinite value makes
      // these NaN, and so the step, since its row's elements say nothing of a result's sign.
      const Expr element =
          strictly(Strict::multiply, value, strictly(Strict::divide, grid.levels, range(row)));
      squares = {Func("squares"), peak.r};
      squares.total(row) += element * element;
      const Expr share = Halide::strict_float(grid.longest / sqrt(squares.total(row)));
      levels(row) = strictly(Strict::multiply, grid.levels, at_most(share, 1.0f));
    } else {
      levels(row) = grid.levels;
    }
    step(row) =
        strictly(Strict::multiply, range(row), strictly(Strict::divide, grid.gain, levels(row)));
    inverse = Func("inverse");
    inverse(row) = strictly(Strict::divide, levels(row), range(row));

    bits(x, row) = grid.of_weights ? dithered(values(x, row) * inverse(row), x)
                                   : nearest(values(x, row) * inverse(row), grid.zero_point);
  } else {
    bits(x, row) = grid.of_weights ? (reinterpret<uint32_t>(values(x, row)) + 0x8000) >> 16
                                   : bf16_bits(values(x, row));
  }

  const int count = per_word(arithmetic);
  const int size = 32 / count;
  const auto word_of = [&](const auto& element) {
    Expr word = element(count - 1) << (32 - size);
    for (int e = 0; e < count - 1; ++e)
      word = word | ((element(e) & ((1 << size) - 1)) << (e * size));
    return word;
  };
  elements = Func("elements");
  along = Func("along");
  across = Func("across");
  elements(x, row) = cast(element_type(arithmetic), bits(x, row));
  along(x, row) = word_of([&](int e) -> Expr { return bits((x * count) + e, row); });
  across(x, row) = word_of([&](int e) -> Expr { return bits(x, (row * count) + e); });
}

Operand score_operand(Arithmetic arithmetic, const Func& rows, const Expr& width,
                      const Expr& zero_point, int group) {
  if (!is_integer(arithmetic)) return {arithmetic, rows};
  const Operand::Grid grid = {width, score_levels(arithmetic, width), zero_point};
  if (arithmetic == Arithmetic::i16) return {arithmetic, rows, grid};
  // Each side's gain makes up for half of the division.
  const float gain = std::sqrt(static_cast<float>(group));
  return {arithmetic, rotated(rows, group), {width, grid.levels, zero_point, gain}};
}

// Real activations have a few large components. If i16's levels allowed for rows of nothing else,
// as those of scores do, a deep row would get under 11 bits.
Operand projection_operand(Arithmetic arithmetic, const Func& rows, const Expr& width,
                           const Expr& zero_point) {
  if (!is_integer(arithmetic)) return {arithmetic, rows};
  Operand::Grid grid = {
      .width = width, .levels = 32767.0f, .zero_point = zero_point, .longest = kLongestRow};
  if (arithmetic == Arithmetic::i16) return {arithmetic, rows, grid};
  grid.levels = 127.0f;
  grid.gain = std::sqrt(static_cast<float>(abi::kDepthGroup));
  return {arithmetic, rotated(flipped(rows), abi::kDepthGroup), grid};
}

KeyOffsets::KeyOffsets(const Func& key_words, const Expr& depth, int zero_point)
    : sum{Func("key_sum"), RDom(0, depth, "d")} {
  const Var j("j");
  sum.total(j) += packed_dot(Arithmetic::i8, Expr(0x01010101U), key_words(sum.r, j));
  result(j) = -zero_point * sum.total(j);
}

Operand value_operand(Arithmetic arithmetic, const Func& rows, const Expr& width) {
  return {arithmetic, rows, {width, static_cast<float>(value_levels(arithmetic))}};
}

// Weights are never negative, so they take all the elements from 0 up, and need no offset.
Operand weight_operand(Arithmetic arithmetic, const Func& weights, const Expr& keys,
                       int zero_point) {
  const auto levels = static_cast<float>(weight_levels(arithmetic) + zero_point);
  return {arithmetic, weights, {.width = keys, .levels = levels, .of_weights = true}};
}

float value_unit(Arithmetic arithmetic) { return 1 / static_cast<float>(value_levels(arithmetic)); }

// bf16 takes more than its weights need, because its log-sum-exp is f32 as ever, and is the
// default.
int exp_degree(Arithmetic arithmetic) {
  return abi::ByArithmetic<int>{{kExactDegree, 4, 3, 2}}[arithmetic];
}

}  // namespace attnc::dsl
