#include "dsl/scalar/interval.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <utility>

namespace attnc::dsl {
namespace {

using Halide::cast;
using Halide::reinterpret;
using Halide::strict_float;

constexpr int32_t kMinInt = std::numeric_limits<int32_t>::min();
constexpr int32_t kMaxInt = std::numeric_limits<int32_t>::max();

// Scanning more of an array than this could cost more than the tile that it might save.
constexpr int kMaxScan = 4096;

Expr wide(const Expr& x) { return cast<int64_t>(x); }
Expr is_finite_real(const Expr& x) { return strict_float(x > -kInfinity && x < kInfinity); }

// Flips the negative half of f32's bit patterns, so that integer order is numeric order and NaN
// lies outside all numbers. It is its own inverse.
Expr flip(const Expr& bits) { return bits ^ ((bits >> 31) & kMaxInt); }

class Analysis {
 public:
  Analysis(const Point<Interval>& box, const std::vector<ParamValue>& params, Arrays arrays)
      : box_(box), params_(params), arrays_(arrays) {}

  MaskBounds run(const Expression& mask) && {
    std::vector<Interval> ranges;
    std::vector<bool> reads_array;
    for (const Node& node : mask) {
      std::vector<Interval> x;
      bool indirect = false;
      for (const int operand : node.operands) {
        x.push_back(ranges[operand]);
        indirect = indirect || reads_array[operand];
      }
      const Interval range = node.op == Op::element ? element(node, x, indirect) : bound(node, x);
      ranges.push_back({lets_.bind(range.low), lets_.bind(range.high), lets_.bind(range.bounded)});
      reads_array.push_back(indirect || node.op == Op::element);
    }
    return {lets_.around(ranges.back().low), lets_.around(ranges.back().high), std::move(extrema_)};
  }

 private:
  Interval bound(const Node& node, const std::vector<Interval>& x) {
    switch (node.op) {
      case Op::constant:
      case Op::size:
      case Op::param: return point(node);
      case Op::score: return {0.0f, 0.0f, never()};
      case Op::batch: return box_.batch;
      case Op::head: return box_.head;
      case Op::query: return box_.query;
      case Op::key: return box_.key;
      case Op::row: return box_.row;
      case Op::q_length: return box_.q_length;
      case Op::kv_length: return box_.kv_length;
      case Op::sin:
      case Op::cos: return wave(node, x[0]);
      case Op::bit_and:
      case Op::bit_or:
      case Op::bit_xor: return bitwise(node.op, x[0], x[1]);
      case Op::logical_not: return {!x[0].high, !x[0].low};
      case Op::logical_and: return {x[0].low && x[1].low, x[0].high && x[1].high};
      case Op::logical_or: return {x[0].low || x[1].low, x[0].high || x[1].high};
      case Op::select: return choice(x[0], x[1], x[2]);
      case Op::less:
      case Op::less_equal:
      case Op::equal: return comparison(node, x[0], x[1]);
      default: return node.kind == Kind::real ? real(node, x) : integer(node, x);
    }
  }

  Interval point(const Node& node) const {
    const Expr value = lower({node}, {}, params_);
    return node.kind == Kind::real ? Interval{value, value, is_finite_real(value)}
                                   : Interval{value, value};
  }

  static Interval choice(const Interval& condition, const Interval& yes, const Interval& no) {
    const auto pick = [&](const Expr& if_yes, const Expr& if_no, const Expr& if_either) {
      return select(condition.low, if_yes, !condition.high, if_no, if_either);
    };
    const bool logical = yes.low.type().is_bool();
    return {pick(yes.low, no.low, logical ? yes.low && no.low : strict_float(min(yes.low, no.low))),
            pick(yes.high, no.high,
                 logical ? yes.high || no.high : strict_float(max(yes.high, no.high))),
            pick(yes.bounded, no.bounded, yes.bounded && no.bounded)};
  }

  static Interval comparison(const Node& node, const Interval& a, const Interval& b) {
    const Expr bounded = a.bounded && b.bounded;
    const auto both_ways = [](const Expr& w, const Expr& x, const Expr& y, const Expr& z) {
      return strict_float(w <= x && y <= z);
    };
    const bool equal = node.op == Op::equal;
    const Expr always =
        equal ? both_ways(a.high, b.low, b.high, a.low) : lower_operation(node, {a.high, b.low});
    const Expr perhaps =
        equal ? both_ways(a.low, b.high, b.low, a.high) : lower_operation(node, {a.low, b.high});
    return {bounded && always, !bounded || perhaps};
  }

  /// For an operation that is monotonic in each operand, the extremes are at the corners.
  template <class Operation>
  Interval corners(const std::vector<Interval>& x, Operation operation) {
    Interval hull;
    for (unsigned corner = 0; corner < 1U << x.size(); ++corner) {
      std::vector<Expr> at(x.size());
      for (size_t i = 0; i < x.size(); ++i) at[i] = corner >> i & 1 ? x[i].high : x[i].low;
      const Expr value = lets_.bind(operation(at));
      hull.low = corner == 0 ? value : strict_float(min(hull.low, value));
      hull.high = corner == 0 ? value : strict_float(max(hull.high, value));
      if (value.type().is_float()) hull.bounded = hull.bounded && is_finite_real(value);
    }
    for (const Interval& operand : x) hull.bounded = hull.bounded && operand.bounded;
    return {lets_.bind(hull.low), lets_.bind(hull.high), hull.bounded};
  }

  static Expr holds_zero(const Interval& x) { return strict_float(x.low <= 0 && x.high >= 0); }

  Interval real(const Node& node, const std::vector<Interval>& x) {
    Interval result = corners(x, [&](const auto& at) { return lower_operation(node, at); });
    if (node.op == Op::abs) result.low = select(holds_zero(x[0]), 0.0f, result.low);
    if (node.op == Op::divide) result.bounded = result.bounded && !holds_zero(x[1]);
    if (node.op == Op::pow) result.bounded = result.bounded && strict_float(x[0].low >= 0.0f);
    constexpr std::array kInexact = {Op::exp,  Op::exp2,    Op::log, Op::log2,
                                     Op::tanh, Op::sigmoid, Op::pow};
    if (std::ranges::count(kInexact, node.op) > 0) {
      // The approximations of these functions are monotonic only to within their error.
      const auto margin = [](const Expr& end) { return (abs(end) * 1e-4f) + 1e-30f; };
      result.low = strict_float(result.low - margin(result.low));
      result.high = strict_float(result.high + margin(result.high));
    }
    return result;
  }

  /// A sine's slope is at most 1, so it strays from the mean of its ends by at most half the width.
  Interval wave(const Node& node, const Interval& x) {
    constexpr float kMargin = 1e-5f;
    const Expr first = lets_.bind(lower_operation(node, {x.low}));
    const Expr last = lets_.bind(lower_operation(node, {x.high}));
    const Expr mean = lets_.bind(strict_float((first + last) * 0.5f));
    const Expr reach = lets_.bind(strict_float(((x.high - x.low) * 0.5f) + kMargin));
    return {strict_float(max(mean - reach, -1 - kMargin)),
            strict_float(min(mean + reach, 1 + kMargin)), x.bounded};
  }

  /// The bits that are set in every value of an interval, and those that are set in some.
  struct Bits {
    Expr always, perhaps;
  };

  Bits bits_of(const Interval& x) {
    Expr varying = lets_.bind(x.low ^ x.high);
    for (int shift = 1; shift < 32; shift *= 2) varying = lets_.bind(varying | (varying >> shift));
    return {lets_.bind(x.low & (varying ^ -1)), lets_.bind(x.low | varying)};
  }

  Interval bitwise(Op op, const Interval& x, const Interval& y) {
    const Bits a = bits_of(x);
    const Bits b = bits_of(y);
    const Bits both = {a.always & b.always, a.perhaps & b.perhaps};
    const Bits either = {a.always | b.always, a.perhaps | b.perhaps};
    const Bits one = {either.always & (both.perhaps ^ -1), either.perhaps & (both.always ^ -1)};
    const Bits& joined = op == Op::bit_or ? either : both;
    const Bits& found = op == Op::bit_xor ? one : joined;
    // The sign is the one bit that lowers a value.
    const Expr open_sign = lets_.bind((found.always ^ found.perhaps) & kMinInt);
    return {found.always ^ open_sign, found.perhaps ^ open_sign};
  }

  /// Works in 64 bits. If the result could wrap in 32 bits, its interval is the whole of i32.
  Interval integer(const Node& node, const std::vector<Interval>& x) {
    if (node.op == Op::modulo) return modulo(x[0], x[1]);
    Interval result = corners(x, [&](const std::vector<Expr>& at) {
      switch (node.op) {
        case Op::negate: return -wide(at[0]);
        case Op::add: return wide(at[0]) + wide(at[1]);
        case Op::subtract: return wide(at[0]) - wide(at[1]);
        case Op::multiply: return wide(at[0]) * wide(at[1]);
        case Op::shift_left: return wide(at[0]) * wide(lower_operation(node, {1, at[1]}));
        case Op::abs: return max(wide(at[0]), -wide(at[0]));
        default: return wide(lower_operation(node, at));
      }
    });
    if (node.op == Op::abs) result.low = select(holds_zero(x[0]), wide(0), result.low);
    if (node.op == Op::divide) result.bounded = !holds_zero(x[1]) && wide(x[0].low) > wide(kMinInt);
    if (node.op == Op::shift_left) result.bounded = x[1].low >= 0 && x[1].high < 31;
    if (node.op == Op::shift_right) result.bounded = x[1].low >= 0;
    const Expr exact =
        lets_.bind(result.bounded && result.low >= kMinInt && result.high <= kMaxInt);
    const auto end = [&](const Expr& value, int32_t otherwise) {
      return cast<int32_t>(
          select(exact, clamp(value, wide(kMinInt), wide(kMaxInt)), wide(otherwise)));
    };
    return {end(result.low, kMinInt), end(result.high, kMaxInt)};
  }

  Interval modulo(const Interval& a, const Interval& b) {
    const auto at = [&](Op op, const Expr& x) {
      return lets_.bind(lower_operation({.op = op}, {x, b.low}));
    };
    const Expr one_period =
        b.low == b.high && b.low > 0 && at(Op::divide, a.low) == at(Op::divide, a.high);
    return {select(one_period, at(Op::modulo, a.low), min(b.low, -1) + 1),
            select(one_period, at(Op::modulo, a.high), max(b.high, 1) - 1)};
  }

  /// Bounds an array's element. An `indirect` subscript comes from another array. It scans the
  /// whole array, because one Halide reduction cannot give the bounds of another.
  Interval element(const Node& node, const std::vector<Interval>& subscripts, bool indirect) {
    if (arrays_ == Arrays::unknown) {
      return node.kind == Kind::integer ? Interval{kMinInt, kMaxInt}
                                        : Interval{0.0f, 0.0f, never()};
    }
    const ParamValue& param = params_[node.param];
    Halide::Region part;
    Expr size = wide(1);
    for (size_t i = subscripts.size(); i-- > 0;) {
      const Expr last = param.shape[i] - 1;
      const Expr low = indirect ? 0 : lets_.around(clamp(subscripts[i].low, 0, last));
      const Expr high = indirect ? last : lets_.around(clamp(subscripts[i].high, 0, last));
      part.emplace_back(low, high - low + 1);
      size *= wide(part.back().extent);
    }
    const Expr scanned = size <= kMaxScan;
    part.back().extent = select(scanned, part.back().extent, 0);

    const auto extremum = [&](bool lowest) {
      const RDom r(part);
      std::vector<Expr> index(r.dimensions());
      for (int i = 0; i < r.dimensions(); ++i) index[i] = r[i];
      Expr item = param.array(index);
      if (node.kind == Kind::real) item = flip(reinterpret<int32_t>(item));
      const Func f(lowest ? "lowest" : "highest");
      f() = lowest ? kMaxInt : kMinInt;
      f() = lowest ? min(f(), item) : max(f(), item);
      extrema_.push_back({f, r});
      return lets_.bind(select(scanned, f(), lowest ? kMinInt : kMaxInt));
    };
    Interval found = {extremum(true), extremum(false)};
    if (node.kind == Kind::integer) return found;
    const Expr low = reinterpret<float>(flip(found.low));
    const Expr high = reinterpret<float>(flip(found.high));
    return {low, high, is_finite_real(low) && is_finite_real(high)};
  }

  const Point<Interval>& box_;
  const std::vector<ParamValue>& params_;
  Arrays arrays_;
  Lets lets_;
  std::vector<Extremum> extrema_;
};

}  // namespace

MaskBounds bound_mask(const Expression& mask, const Point<Interval>& box,
                      const std::vector<ParamValue>& params, Arrays arrays) {
  return Analysis(box, params, arrays).run(mask);
}

}  // namespace attnc::dsl
