#include "dsl/scalar/math.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>
#include <vector>

namespace attnc::dsl {
namespace {

using Halide::reinterpret;
using Halide::select;
using Halide::strict_float;

constexpr float kLog2E = std::numbers::log2e_v<float>;
constexpr float kLn2 = std::numbers::ln2_v<float>;
constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;
constexpr uint32_t kNaNBits = 0x7FC00000;

// Minimax fits of (2^f - 1) / f on [-1/2, 1/2], highest power first. The short one keeps the
// relative error of 2^f under 1e-7, and the long one that of 2^f - 1 under 2e-8.
// NOLINTBEGIN(modernize-use-std-numbers): fitted, and only close to ln 2.
constexpr std::array kShortFit = {0.00132647273f, 0.00967151299f, 0.0555073358f, 0.240222424f,
                                  0.693147004f};
constexpr std::array kLongFit = {0.000154035122f, 0.00133907353f, 0.00961823761f,
                                 0.0555035733f,   0.240226492f,   0.693147182f};
constexpr std::array kQuarticFit = {0.00958285531f, 0.0559064304f, 0.240240986f, 0.693124193f};
constexpr std::array kCubicFit = {0.0550089512f, 0.24221101f, 0.69328293f};
constexpr std::array kQuadraticFit = {0.239864325f, 0.702942239f};
// NOLINTEND(modernize-use-std-numbers)

Expr polynomial(const Expr& x, std::span<const float> coefficients) {
  Expr sum = coefficients.front();
  for (const float coefficient : coefficients.subspan(1)) sum = sum * x + coefficient;
  return sum;
}

// x * factor = n + fraction, with n whole and |fraction| <= 1/2.
struct Reduced {
  Expr fraction;
  Expr power;  // 2^(n - shift), or 0 if that is 2^-127
};

// Adding 1.5 * 2^23 rounds to a whole number n, and leaves it in the low bits.
Expr rounder_for(const Expr& shift) {
  return Halide::cast<float>((3 << (kMantissaBits - 1)) + kExponentBias - shift);
}

// 2^(n - shift), from such a sum.
Expr power_in(const Expr& rounded) {
  return reinterpret<float>(reinterpret<uint32_t>(rounded) << kMantissaBits);
}

Reduced reduce(const Expr& x, float factor, const Expr& shift) {
  const Expr rounder = rounder_for(shift);
  const Expr rounded = x * factor + rounder;
  // This is written as a sum. LLVM would rewrite a nested difference, drop its strictness, and
  // cancel the rounding.
  return {x * factor + strictly(Strict::subtract, rounder, rounded), power_in(rounded)};
}

// Turns a fit of (2^f - 1) / f into one of (e^r - 1) / r.
std::vector<float> in_base_e(std::span<const float> fit) {
  std::vector<float> scaled(fit.size());
  for (size_t n = 0; n < fit.size(); ++n)
    scaled[n] = static_cast<float>(fit[n] * std::pow(std::numbers::log2e, fit.size() - n));
  return scaled;
}

// 2^(x * factor) over the whole range of f32.
Expr power_of_two(const Expr& x, float factor) {
  // The exponent is off by one until the last multiply, because 2^127.9 is an f32 but 2^128 is not.
  const Expr positive = strict_float(x > 0.0f);
  const Expr bounded = at_most(at_least(x, -128.0f / factor), 129.0f / factor);
  const auto [f, power] = reduce(bounded, factor, select(positive, 1, -1));
  const Expr off_by_one = strictly(Strict::multiply, polynomial(f, kLongFit) * f + 1.0f, power);
  return strictly(Strict::multiply, off_by_one, select(positive, 2.0f, 0.5f));
}

Expr logarithm(const Expr& x, bool binary) {
  // x = 2^n * m with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)).
  constexpr uint32_t kSqrtHalf = 0x3F3504F3;
  constexpr std::array kAtanh = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
  const Expr bits = reinterpret<uint32_t>(x);
  const Expr n = reinterpret<int32_t>(bits - Expr(kSqrtHalf)) >> kMantissaBits;
  const Expr m = reinterpret<float>(bits - (reinterpret<uint32_t>(n) << kMantissaBits));
  const Expr z = (m - 1.0f) / (m + 1.0f);
  const Expr whole = Halide::cast<float>(n);
  const Expr rest = z * polynomial(z * z, kAtanh);
  const Expr finite = binary ? whole + (rest * kLog2E) : (whole * kLn2) + rest;
  return strict_float(select(x == 0.0f, -kInfinity, x == kInfinity, kInfinity, x > 0.0f, finite,
                             std::numeric_limits<float>::quiet_NaN()));
}

constexpr uint32_t kSignBit = uint32_t{1} << 31;

Expr magnitude_of(const Expr& x) {
  return reinterpret<float>(reinterpret<uint32_t>(x) & Expr(~kSignBit));
}

// The fraction of x / 2 pi in units of 2^-32, for x >= 1. As in Payne and Hanek's method, the
// exponent picks the 64 bits of 1 / 2 pi that matter: earlier ones give only whole turns.
Expr turn_of(const Expr& x, Lets& lets) {
  constexpr std::array<uint32_t, 7> kBits = {0,          0x28BE60DB, 0x9391054A, 0x7F09D5F4,
                                             0x7D4D3770, 0x36D8A566, 0x4F10E410};
  const Expr bits = reinterpret<uint32_t>(x);
  const Expr skipped = lets.bind((bits >> kMantissaBits) + 32 - (kExponentBias + kMantissaBits));
  const Expr shift = lets.bind(skipped & 31);
  std::array<Expr, 3> words;
  for (size_t w = 0; w < words.size(); ++w) {
    Expr word(kBits.at(w));
    for (int n = 1; n < 5; ++n) word = select(skipped >= 32 * n, Expr(kBits.at(w + n)), word);
    words.at(w) = lets.bind(word);
  }
  const auto window = [&](size_t w) {
    return (words.at(w) << shift) | ((words.at(w + 1) >> 1) >> (31 - shift));
  };
  const Expr mantissa = lets.bind((bits & 0x7FFFFF) | 0x800000);
  const Expr low = lets.bind(window(1) >> 12);
  return (mantissa * window(0)) + (((mantissa >> 12) * low) >> 8) +
         (((mantissa & 0xFFF) * low) >> 20);
}

// sin(x + quarters * pi / 2) for x >= 0.
Expr sine(const Expr& angle, uint32_t quarters) {
  constexpr auto kUnit = static_cast<float>(std::numbers::pi / 0x1p31);
  constexpr std::array kTaylor = {
      1.0f / 6227020800.0f, -1.0f / 39916800.0f, 1.0f / 362880, -1.0f / 5040,
      1.0f / 120,           -1.0f / 6,           1.0f};
  Lets lets;
  const Expr x = lets.bind(angle);
  const Expr small = lets.bind(strict_float(x < 1.0f));
  const Expr near = Halide::cast<int32_t>(strict_float(select(small, x, 0.0f) * (1 / kUnit)));
  const Expr far = turn_of(x, lets);
  const Expr turn =
      lets.bind(select(small, reinterpret<uint32_t>(near), far) + Expr(quarters << 30));
  // Half a turn only changes the sign.
  const Expr rest = lets.bind(reinterpret<int32_t>(turn << 1) >> 1);
  const Expr sign = (turn - reinterpret<uint32_t>(rest)) & Expr(kSignBit);
  const Expr reduced = Halide::cast<float>(rest) * kUnit;
  const Expr r = lets.bind(quarters == 0 ? select(small, x, reduced) : reduced);
  const Expr value = lets.bind(reinterpret<uint32_t>(r * polynomial(r * r, kTaylor)) ^ sign);
  return lets.around(
      reinterpret<float>(select(strict_float(x < kInfinity), value, Expr(kNaNBits))));
}

}  // namespace

Expr at_least(const Expr& x, const Expr& floor) { return strictly(Strict::max, floor, x); }
Expr at_most(const Expr& x, const Expr& ceiling) { return strictly(Strict::min, ceiling, x); }

Expr exp_below(const Expr& x, const Expr& peak, const Expr& headroom, int degree) {
  const std::array<std::span<const float>, 4> fits = {kQuadraticFit, kCubicFit, kQuarticFit,
                                                      kShortFit};
  const Expr underflow = Halide::cast<float>(headroom - kExponentBias) * kLn2;
  const Expr gap = at_least(strictly(Strict::subtract, x, peak), underflow);

  // gap = n ln 2 + r. Unlike in `reduce`, no product is used twice, so each fuses with its sum.
  const Expr rounder = rounder_for(headroom);
  const Expr rounded = (gap * kLog2E) + rounder;
  const Expr r = (strictly(Strict::subtract, rounder, rounded) * kLn2) + gap;
  return strictly(Strict::multiply, (polynomial(r, in_base_e(fits.at(degree - 2))) * r) + 1.0f,
                  power_in(rounded));
}

Expr exp_of(const Expr& x) { return power_of_two(x, kLog2E); }
Expr exp2_of(const Expr& x) { return power_of_two(x, 1.0f); }

Expr log_of(const Expr& x) { return logarithm(x, false); }
Expr log2_of(const Expr& x) { return logarithm(x, true); }

Expr tanh_of(const Expr& x) {
  // tanh |x| = e / (e + 2) with e = exp(2|x|) - 1, which is formed without cancellation near 0.
  const Expr bits = reinterpret<uint32_t>(x);
  const Expr sign = bits & Expr(kSignBit);
  const auto [f, power] = reduce(at_most(reinterpret<float>(bits ^ sign), 10.0f), 2 * kLog2E, 0);
  const Expr e = (polynomial(f, kLongFit) * f * power) + strictly(Strict::subtract, power, 1.0f);
  const Expr magnitude = strictly(Strict::divide, e, strictly(Strict::add, e, 2.0f));
  return reinterpret<float>(reinterpret<uint32_t>(magnitude) | sign);
}

Expr sigmoid_of(const Expr& x) {
  const Expr e = exp_of(strictly(Strict::multiply, x, -1.0f));
  return strictly(Strict::divide, 1.0f, strictly(Strict::add, e, 1.0f));
}

Expr pow_of(const Expr& x, const Expr& y) {
  Lets lets;
  const Expr base = lets.bind(magnitude_of(x));
  const Expr exponent = lets.bind(strictly(Strict::multiply, y, log2_of(base)));
  const Expr power = lets.bind(exp2_of(exponent));
  const Expr half = lets.bind(strict_float(y * 0.5f));
  const Expr whole = lets.bind(strict_float(floor(y) == y));
  const Expr size = lets.bind(strict_float(select(y == 0.0f || base == 1.0f, 1.0f, power)));
  const Expr odd = whole && strict_float(floor(half) != half);
  const Expr sign = select(odd, reinterpret<uint32_t>(x) & Expr(kSignBit), Expr(0U));
  const Expr undefined = strict_float(x < 0.0f && base != kInfinity) && !whole;
  return lets.around(
      reinterpret<float>(select(undefined, Expr(kNaNBits), reinterpret<uint32_t>(size) ^ sign)));
}

Expr sin_of(const Expr& x) {
  const Expr sign = reinterpret<uint32_t>(x) & Expr(kSignBit);
  return reinterpret<float>(reinterpret<uint32_t>(sine(magnitude_of(x), 0)) ^ sign);
}

Expr cos_of(const Expr& x) { return sine(magnitude_of(x), 1); }

}  // namespace attnc::dsl
