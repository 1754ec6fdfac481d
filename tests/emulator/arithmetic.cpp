// The instructions that each lane computes from its own registers.
#include <algorithm>
#include <functional>
#include <limits>
#include <map>

#include "tests/emulator/reals.h"
#include "tests/emulator/warp.h"

namespace attnc::emulator {
namespace {

using Bits = uint64_t;
using Table = std::map<std::string, Action>;

/// Makes an action that computes `f(instruction, a, b, c)` in each lane. `f` must have no state.
template <class F>
Action lanewise(F /*f*/) {
  return [](Warp& warp, const Instruction& i, Lanes lanes) {
    const Row& a = warp.operand(i, 1);
    const Row& b = warp.operand(i, 2);
    const Row& c = warp.operand(i, 3);
    Row result;
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = F{}(i, a[lane], b[lane], c[lane]);
    Row& to = warp.operand(i, 0);
    if (lanes == kAllLanes) {
      to = result;
    } else {
      for_each_lane(lanes, [&](int lane) { to[lane] = result[lane]; });
    }
  };
}

/// Makes an integer action from `f(a, b)` or `f(type, a, b, c)`. It extends a and b to 64 bits.
template <class F>
Action integers(F /*f*/) {
  return lanewise([](const Instruction& i, Bits a, Bits b, [[maybe_unused]] Bits c) -> Bits {
    if constexpr (std::is_invocable_v<F, Bits, Bits>) {
      return F{}(i.source.read(a), i.source.read(b));
    } else {
      return F{}(i.source, i.source.read(a), i.source.read(b), c);
    }
  });
}

template <class Relation>
Action ordered(Relation /*relation*/) {
  return integers(
      [](const Type& t, Bits a, Bits b, Bits) { return Relation{}(t.rank(a), t.rank(b)); });
}

template <class F>
Action reals(F /*f*/) {
  return lanewise([](const Instruction&, Bits a, Bits b, Bits c) {
    return to_f32(F{}(from_f32(a), from_f32(b), from_f32(c)));
  });
}

float real_of(const Type& type, Bits x) {
  if (type.bits == 32) return from_f32(x);
  return type.name.front() == 'b' ? from_bf16(x) : from_f16(x);
}

template <class Relation>
Action compared(Relation /*relation*/) {
  return lanewise([](const Instruction& i, Bits a, Bits b, Bits) -> Bits {
    return Relation{}(real_of(i.source, a), real_of(i.source, b));
  });
}

// A division by zero gives some value, and does not trap.
Bits divide(const Type& t, Bits a, Bits b) {
  if (b == 0) return ~Bits{0};
  if (t.sign == 0) return a / b;
  return b == ~Bits{0} ? -a : static_cast<int64_t>(a) / static_cast<int64_t>(b);
}

Bits shift_right(const Type& t, Bits a, Bits count) {
  if (t.sign != 0) return static_cast<int64_t>(a) >> std::min<Bits>(count, 63);
  return count < 64 ? a >> count : 0;
}

Bits high_half(const Type& t, Bits a, Bits b) {
  const auto wide = [&](Bits x) { return t.sign != 0 ? __int128_t{static_cast<int64_t>(x)} : x; };
  return static_cast<Bits>((static_cast<__uint128_t>(wide(a)) * wide(b)) >> t.bits);
}

Bits extract_field(const Type& t, Bits a, Bits position, Bits length) {
  const Bits top = Bits{1} << ((length - 1) % 64);
  const Bits field = shift_right(t, a, position) & ((2 * top) - 1);
  return t.sign != 0 ? (field ^ top) - top : field;
}

// Each nibble chooses one of the eight bytes. If its top bit is set, it takes that byte's sign.
Bits permute(Bits a, Bits b, Bits choices) {
  Bits result = 0;
  for (int n = 0; n < 4; ++n, choices >>= 4) {
    const Bits byte = ((a | (b << 32)) >> (8 * (choices & 7))) & 0xFF;
    result |= ((choices & 8) != 0 ? (byte >> 7) * 0xFF : byte) << (8 * n);
  }
  return result;
}

const Table& integer_actions() {
  const Action multiply_add =
      integers([](const Type&, Bits a, Bits b, Bits c) { return (a * b) + c; });
  static const Table table = {
      {"add", integers(std::plus())},
      {"sub", integers(std::minus())},
      {"mul.lo", integers(std::multiplies())},
      {"mul.wide", integers(std::multiplies())},
      {"mad.lo", multiply_add},
      {"mad.wide", multiply_add},
      {"mul.hi", integers([](const Type& t, Bits a, Bits b, Bits) { return high_half(t, a, b); })},
      {"div", integers([](const Type& t, Bits a, Bits b, Bits) { return divide(t, a, b); })},
      {"rem",
       integers([](const Type& t, Bits a, Bits b, Bits) { return a - (b * divide(t, a, b)); })},
      {"neg", integers([](Bits a, Bits) { return -a; })},
      {"abs", integers([](Bits a, Bits) { return a >> 63 != 0 ? -a : a; })},
      {"min",
       integers([](const Type& t, Bits a, Bits b, Bits) { return t.rank(a) < t.rank(b) ? a : b; })},
      {"max",
       integers([](const Type& t, Bits a, Bits b, Bits) { return t.rank(a) < t.rank(b) ? b : a; })},
      {"min.relu", integers([](const Type& t, Bits a, Bits b, Bits) {
         const Bits least = t.rank(a) < t.rank(b) ? a : b;
         return t.rank(least) < t.rank(0) ? 0 : least;
       })},
      {"and", integers(std::bit_and())},
      {"or", integers(std::bit_or())},
      {"xor", integers(std::bit_xor())},
      {"not", integers([](Bits a, Bits) { return ~a; })},
      {"shl", integers([](Bits a, Bits b) { return (b & UINT32_MAX) < 64 ? a << (b & 63) : 0; })},
      {"shr", integers([](const Type& t, Bits a, Bits b, Bits) {
         return shift_right(t, a, b & UINT32_MAX);
       })},
      {"shf.l.wrap", integers([](const Type&, Bits low, Bits high, Bits count) {
         return (((high << 32) | low) << (count & 31)) >> 32;
       })},
      {"bfe", integers([](const Type& t, Bits a, Bits b, Bits c) {
         return extract_field(t, a, b & 0xFF, c & 0xFF);
       })},
      {"prmt", integers([](const Type&, Bits a, Bits b, Bits c) { return permute(a, b, c); })},
      {"cvt", lanewise([](const Instruction& i, Bits a, Bits, Bits) {
         return i.type.read(i.source.read(a));
       })},
      {"setp.eq", integers(std::equal_to())},
      {"setp.ne", integers(std::not_equal_to())},
      {"setp.lt", ordered(std::less())},
      {"setp.le", ordered(std::less_equal())},
      {"setp.gt", ordered(std::greater())},
      {"setp.ge", ordered(std::greater_equal())},
  };
  return table;
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

/// Has the error of 2^-11 that the PTX manual allows `tanh.approx`.
float coarse_tanh(float x) {
  int exponent = 0;
  const float fraction = std::frexp(std::tanh(x), &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, 11)), exponent - 11);
}

// The other approximate instructions are computed exactly here, but they still flush to zero.
const Table& f32_actions() {
  const Action add = reals([](float a, float b, float) { return a + b; });
  const Action subtract = reals([](float a, float b, float) { return a - b; });
  const Action multiply = reals([](float a, float b, float) { return a * b; });
  const Action quotient = reals([](float a, float b, float) { return a / b; });
  static const Table table = {
      {"add", add},
      {"add.rn", add},
      {"sub", subtract},
      {"sub.rn", subtract},
      {"mul", multiply},
      {"mul.rn", multiply},
      {"div.rn", quotient},
      {"div.full", quotient},
      {"fma.rn", reals([](float a, float b, float c) { return std::fma(a, b, c); })},
      {"neg", reals([](float a, float, float) { return -a; })},
      {"abs", reals([](float a, float, float) { return std::abs(a); })},
      {"min", reals([](float a, float b, float) { return b < a || std::isnan(a) ? b : a; })},
      {"max", reals([](float a, float b, float) { return b > a || std::isnan(a) ? b : a; })},
      {"rcp.rn", reals([](float a, float, float) { return 1 / a; })},
      {"rcp.approx.ftz", reals([](float a, float, float) { return flushed(1 / flushed(a)); })},
      {"tanh.approx", reals([](float a, float, float) { return coarse_tanh(a); })},
      {"sqrt.rn", reals([](float a, float, float) { return std::sqrt(a); })},
      {"copysign", reals([](float a, float b, float) { return std::copysign(b, a); })},
      {"cvt.rmi", reals([](float a, float, float) { return std::floor(a); })},
      {"cvt.rmi.ftz", reals([](float a, float, float) { return std::floor(flushed(a)); })},
      {"cvt.rni", reals([](float a, float, float) { return std::nearbyint(a); })},
      {"cvt.rpi", reals([](float a, float, float) { return std::ceil(a); })},
      {"cvt.rzi", reals([](float a, float, float) { return std::trunc(a); })},
      {"ex2.approx.ftz", reals([](float a, float, float) { return a < -126 ? 0 : std::exp2(a); })},
  };
  return table;
}

// Only the comparisons that end in `u` hold when either operand is NaN.
const Table& real_comparisons() {
  static const Table table = {
      {"setp.eq", compared([](float a, float b) { return a == b; })},
      {"setp.ne", compared([](float a, float b) { return a < b || a > b; })},
      {"setp.lt", compared([](float a, float b) { return a < b; })},
      {"setp.le", compared([](float a, float b) { return a <= b; })},
      {"setp.gt", compared([](float a, float b) { return a > b; })},
      {"setp.ge", compared([](float a, float b) { return a >= b; })},
      {"setp.equ", compared([](float a, float b) { return !std::islessgreater(a, b); })},
      {"setp.neu", compared([](float a, float b) { return a != b; })},
      {"setp.ltu", compared([](float a, float b) { return !(a >= b); })},
      {"setp.leu", compared([](float a, float b) { return !(a > b); })},
      {"setp.gtu", compared([](float a, float b) { return !(a <= b); })},
      {"setp.geu", compared([](float a, float b) { return !(a < b); })},
      {"setp.nan", compared([](float a, float b) { return std::isunordered(a, b); })},
      {"setp.num", compared([](float a, float b) { return !std::isunordered(a, b); })},
  };
  return table;
}

/// The conversions to or from a real type. The key is the whole mnemonic.
const Table& conversions() {
  using I = const Instruction&;
  const Action widen =
      lanewise([](I i, Bits a, Bits, Bits) { return to_f32(real_of(i.source, a)); });
  const Action from_integer = lanewise([](I i, Bits a, Bits, Bits) {
    return to_f32(static_cast<float>(static_cast<int64_t>(i.source.read(a))));
  });
  static const Table table = {
      {"cvt.f32.f16", widen},
      {"cvt.f32.bf16", widen},
      {"cvt.rn.f32.s16", from_integer},
      {"cvt.rn.f32.u16", from_integer},
      {"cvt.rn.f32.s32", from_integer},
      {"cvt.rn.f32.u32", from_integer},
      {"cvt.rn.f32.s64", from_integer},
      {"cvt.rn.f16.f32", lanewise([](I, Bits a, Bits, Bits) { return to_f16(from_f32(a)); })},
      {"cvt.rn.bf16.f32", lanewise([](I, Bits a, Bits, Bits) { return to_bf16(from_f32(a)); })},
      {"cvt.rn.f16x2.f32", lanewise([](I, Bits a, Bits b, Bits) {
         return (to_f16(from_f32(a)) << 16) | to_f16(from_f32(b));
       })},
      {"cvt.rn.bf16x2.f32", lanewise([](I, Bits a, Bits b, Bits) {
         return (to_bf16(from_f32(a)) << 16) | to_bf16(from_f32(b));
       })},
      {"cvt.rzi.u32.f32", lanewise([](I, Bits a, Bits, Bits) -> Bits {
         const double x = from_f32(a);
         return std::isnan(x) ? 0 : static_cast<Bits>(std::clamp<double>(x, 0, UINT32_MAX));
       })},
      {"cvt.rzi.s32.f32", lanewise([](I, Bits a, Bits, Bits) -> Bits {
         const double x = from_f32(a);
         return std::isnan(x) ? 0
                              : static_cast<int64_t>(std::clamp<double>(x, INT32_MIN, INT32_MAX));
       })},
  };
  return table;
}

void unpack(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    const Bits both = warp.operand(i, 2)[lane];
    warp.operand(i, 0)[lane] = both;
    warp.operand(i, 1)[lane] = both >> (i.type.bits / 2);
  });
}

Action move_action(const Instruction& instruction) {
  if (instruction.operand_count > 3) return nullptr;
  if (instruction.first_vector == 2) return unpack;
  if (instruction.second_vector == 1)
    return lanewise([](const Instruction&, Bits a, Bits, Bits) { return a; });
  return lanewise([](const Instruction& i, Bits low, Bits high, Bits) {
    return (low & (i.type.mask >> (i.type.bits / 2))) | (high << (i.type.bits / 2));
  });
}

Action find(const Table& table, const std::string& name) {
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace

Action arithmetic_action(const std::string& name, const Instruction& instruction) {
  const std::string to(instruction.type.name);
  const std::string from(instruction.source.name);
  // A tensor map's parameter holds its place in the launch, which serves as its address.
  if (name == "mov" || name == "cvta.param" || name == "cvta.to.global")
    return move_action(instruction);
  if (name == "selp")
    return lanewise(
        [](const Instruction&, Bits a, Bits b, Bits c) { return (c & 1) != 0 ? a : b; });
  if (!instruction.type.is_real() && !instruction.source.is_real())
    return find(integer_actions(), name);
  if (to != from) return find(conversions(), name + "." + to + "." + from);
  if (name.starts_with("setp") && !to.ends_with("x2")) return find(real_comparisons(), name);
  return to == "f32" ? find(f32_actions(), name) : nullptr;
}

}  // namespace attnc::emulator
