#include "dsl/algorithm/blocks.h"

#include <cstdint>
#include <limits>

#include "dsl/scalar/lanes.h"
#include "runtime/abi/cpu.h"

namespace attnc::dsl {
namespace {

using abi::kBlock;
using Halide::cast;
using Halide::reinterpret;
using Halide::strict_float;

constexpr int kNibbleZero = 8;
constexpr int kByteZero = 128;

// Dithering may round a weight up by one more.
constexpr int kWeightLevels = 32766;
static_assert(int64_t{abi::kMaxKeyBlock} * 0xFF * (kWeightLevels + 1) <=
                  std::numeric_limits<int32_t>::max(),
              "a sum of weighted values must fit in i32");

/// The `n`th code of each byte of `bytes`.
Expr nibbles(const Expr& bytes, const Expr& n, uint32_t mask) {
  return (bytes >> cast<uint32_t>(4 * n)) & Expr(mask);
}

/// Dithers a weight of either sign. Adding 3 * 2^16 leaves 6 bits of fraction.
Expr dithered_i16(const Expr& value, const Expr& key) {
  constexpr int kRounder = 0x48400000;
  const Expr rounder = reinterpret<float>((dither_of(key) >> 2) | kRounder);
  return cast<uint16_t>(reinterpret<uint32_t>(value + rounder) >> 6);
}

Expr signed_value(const Expr& bits) {
  return cast<int32_t>(reinterpret(bits.type().with_code(Halide::Type::Int), bits));
}

}  // namespace

Func dequantised(DType type, const Func& codes, const Func& scales) {
  const Var x("x");
  const Var row("row");
  const int bytes = code_bytes(type);
  const Expr byte = codes((x / kBlock * bytes) + (x % bytes), row);
  const Expr integer =
      type == DType::q8_0
          ? signed_value(byte)
          : cast<int32_t>(nibbles(cast<uint32_t>(byte), x / bytes % 2, 0x0F)) - kNibbleZero;
  const Func values("dequantised");
  values(x, row) =
      strictly(Strict::multiply, cast<float>(integer), widen(scales(x / kBlock, row), DType::f16));
  return values;
}

Quantised::Quantised(DType type, const Func& values)
    : peak{Func("peak"), RDom(0, kBlock, "x")}, first_peak{Func("first_peak"), peak.r} {
  const Var y("y");
  const Var b("b");
  const Var row("row");
  const auto value = [&](const Expr& x) -> Expr { return values((b * kBlock) + x, row); };
  const Expr x = peak.r;
  peak.total(b, row) = cast<uint32_t>(0);
  peak.total(b, row) = max(peak.total(b, row), magnitude_bits(value(x)));

  // An earlier component ranks higher, and the lowest bit carries its sign.
  const Expr rank = cast<uint32_t>(2 * (kBlock - x)) | (reinterpret<uint32_t>(value(x)) >> 31);
  first_peak.total(b, row) = cast<uint32_t>(0);
  first_peak.total(b, row) = max(first_peak.total(b, row),
                                 select(magnitude_bits(value(x)) == peak.total(b, row), rank, 0));

  const Expr bits = peak.total(b, row);
  const Expr sign = select(bits == 0, 0, first_peak.total(b, row) << 31);
  step(b, row) = type == DType::q8_0 ? strict_float(reinterpret<float>(bits) / 127.0f)
                                     : strict_float(reinterpret<float>(bits | sign) / -8.0f);
  scales(b, row) = narrow(step(b, row), DType::f16);

  const Expr inverse = strict_float(select(step(b, row) == 0.0f, 0.0f, 1.0f / step(b, row)));
  const auto code = [&](const Expr& component) {
    const Expr scaled = strict_float(value(component) * inverse);
    if (type == DType::q4_0) return clamp(cast<int32_t>(strict_float(scaled + 8.5f)), 0, 15);
    // Adding just under a half and cutting rounds ties away from zero, and nothing else.
    const Expr half = reinterpret<float>((reinterpret<uint32_t>(scaled) & Expr(0x80000000U)) |
                                         reinterpret<uint32_t>(Expr(0x1.FFFFFEp-2f)));
    return cast<int32_t>(strict_float(scaled + half)) & 0xFF;
  };
  codes(y, b, row) =
      cast<uint8_t>(type == DType::q8_0 ? code(y) : code(y) | (code(y + code_bytes(type)) << 4));
}

Func by_block(const Func& query) {
  const Var x("x");
  const Var i("i");
  const Var b("b");
  const Func parts("parts");
  parts(x, i, b) = query((b * kBlock) + x, i);
  return parts;
}

IntegerScores::IntegerScores(DType type, Arithmetic arithmetic, int zero_point, const Expr& blocks,
                             const Expr& rows, const Func& parts, const Func& codes,
                             const Func& scales) {
  const Var x("x");
  const Var part("part");
  const Var b("b");
  const Var i("i");
  const Var j("j");
  queries = {arithmetic, parts, {kBlock, arithmetic == Arithmetic::i8 ? 127.0f : 32767.0f}};

  // Bytes that are widened are cheapest without a sign, and flipping its bit adds 128.
  const bool packed = type == DType::q4_0;
  const int halves = 4 / per_word(arithmetic);
  const int byte_zero = halves == 1 ? zero_point : kByteZero;
  query_sum = {Func("query_sum"), RDom(0, kBlock, "x")};
  query_sum.total(part) += signed_value(queries.elements(query_sum.r, part));
  offsets(part) = -(packed ? kNibbleZero : byte_zero) * query_sum.total(part);

  const int words = code_bytes(type) / 4;
  key_words(x, b, j) = codes((b * words) + x, j);
  dot = {Func("dot"), RDom(0, halves, 0, words, 0, codes_per_byte(type), "d")};
  const Expr stored = key_words(dot.r.y, b, j);
  const Expr bytes =
      packed ? nibbles(stored, dot.r.z, 0x0F0F0F0F) : stored ^ Expr(0x01010101U * byte_zero);
  const Expr word = (((dot.r.z * words) + dot.r.y) * halves) + dot.r.x;
  dot.total(j, i, b) = offsets((b * rows) + i);
  dot.total(j, i, b) += packed_dot(arithmetic, halves == 1 ? bytes : half_of(bytes, dot.r.x),
                                   queries.along(word, (b * rows) + i));

  // The two factors are applied in turn, since their product may overflow.
  total = {Func("total"), RDom(0, blocks, "b")};
  Expr term = cast<float>(dot.total(j, i, total.r));
  if (is_blocked(type)) term = strictly(Strict::multiply, term, scales(j, total.r));
  total.total(j, i) += term * queries.step((total.r * rows) + i);
}

IntegerSum::IntegerSum(DType type, const Expr& blocks, const Expr& keys, const Func& weights,
                       const Func& codes, const Func& scales) {
  const Var y("y");
  const Var n("n");
  const Var b("b");
  const Var i("i");
  const Var j("j");
  widest = {Func("widest"), RDom(0, is_blocked(type) ? blocks : 1, "b")};
  widest.total(j) = cast<uint32_t>(0);
  widest.total(j) = max(widest.total(j), magnitude_bits(scales(j, widest.r)));
  ranges(j) = reinterpret<float>(widest.total(j));
  const Func bound("bound");
  bound(j, i) = strictly(Strict::multiply, weights(j, i), ranges(j));
  bounds = {Arithmetic::i16, bound, {keys, static_cast<float>(kWeightLevels)}};

  elements(j, b, i) =
      dithered_i16(strictly(Strict::multiply, weights(j, i), scales(j, b)) * bounds.inverse(i), j);
  words(j, b, i) = Halide::concat_bits({elements(2 * j, b, i), elements((2 * j) + 1, b, i)});
  weight_sum = {Func("weight_sum"), RDom(0, keys, "k")};
  weight_sum.total(i, b) += signed_value(elements(weight_sum.r, b, i));
  offsets(i, b) = -kNibbleZero * weight_sum.total(i, b);

  const bool packed = type == DType::q4_0;
  dot = {Func("dot"), RDom(0, keys / 2, "w")};
  const Expr first = codes((b * code_bytes(type)) + y, 2 * dot.r);
  const Expr second = codes((b * code_bytes(type)) + y, (2 * dot.r) + 1);
  // The sums of whole bytes and of their upper codes take one mask between them, and no shift.
  const Expr bytes = cast<uint32_t>(first) | (cast<uint32_t>(second) << 16);
  const Expr pair =
      packed ? select(n == 0, bytes, bytes & 0x00F000F0)
             : zipped(cast<int16_t>(signed_value(first)), cast<int16_t>(signed_value(second)));
  dot.total(y, n, b, i) +=
      packed_dot(Arithmetic::i16, words(dot.r, is_blocked(type) ? Expr(b) : 0, i), pair);
  Expr sum = dot.total(y, n, b, i);
  if (packed) {
    const Expr upper = dot.total(y, 1, b, i);
    sum = select(n == 0, dot.total(y, 0, b, i) - upper, upper >> 4) + offsets(i, b);
  }
  const Expr total = strictly(Strict::multiply, cast<float>(sum), bounds.step(i));
  totals(y, n, b, i) = packed ? total : unzipped(total);
}

}  // namespace attnc::dsl
