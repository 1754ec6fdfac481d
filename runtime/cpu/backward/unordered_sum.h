// A sum of floating-point numbers whose bits do not depend on their order.
#pragma once

#include <cmath>
#include <cstdint>

namespace attnc::runtime {

/// This is Demmel and Nguyen's binned sum. Every term is cut into integers at the multiples of 32
/// bits, and only the two highest bins that any term has reached are kept. What a term adds to a
/// bin does not depend on the other terms, and integers add exactly. So each term is rounded 32
/// bits or more below the largest, and there may be 2^31 of them.
class UnorderedSum {
 public:
  void add(double term) {
    if (!std::isfinite(term)) {
      special_ += static_cast<float>(term);
      return;
    }
    if (term == 0) return;
    const int32_t bin = std::ilogb(term) >> kLogBits;
    if (bin > bin_) {
      low_ = bin == bin_ + 1 ? high_ : 0;
      high_ = 0;
      bin_ = bin;
    }
    const double scaled = std::ldexp(term, -bin_ * kBits);
    const auto high = static_cast<int64_t>(scaled);
    high_ += high;
    low_ += static_cast<int64_t>((scaled - static_cast<double>(high)) * kRadix);
  }

  float value() const {
    if (special_ != 0) return special_;
    const double scaled = static_cast<double>(high_) + (static_cast<double>(low_) / kRadix);
    return static_cast<float>(std::ldexp(scaled, bin_ * kBits));
  }

 private:
  static constexpr int kLogBits = 5, kBits = 1 << kLogBits;
  static constexpr double kRadix = int64_t{1} << kBits;

  int64_t high_ = 0, low_ = 0;
  int32_t bin_ = -8;   // This is below every f32.
  float special_ = 0;  // The sum of the infinities and NaNs.
};

}  // namespace attnc::runtime
