#include "runtime/cpu/backward/unordered_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace attnc::runtime {
namespace {

float sum_of(const std::vector<double>& terms) {
  UnorderedSum sum;
  for (const double term : terms) sum.add(term);
  return sum.value();
}

TEST(UnorderedSum, HasTheSameBitsInAnyOrderEvenWhenTermsCancel) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int top = -100; top <= 100; top += 7) {
    std::vector<double> terms;
    long double exact = 0;
    for (int n = 0; n < 80; ++n) {
      terms.push_back(std::ldexp(std::normal_distribution()(random), top - n));
      if (n < 4) terms.push_back(-terms.back());
      exact += n < 4 ? 0 : terms.back();
    }
    const float first = sum_of(terms);
    EXPECT_NEAR(first, exact, std::ldexp(1, top - 24));
    for (int n = 0; n < 20; ++n) {
      std::ranges::shuffle(terms, random);
      EXPECT_EQ(sum_of(terms), first);
    }
  }
}

TEST(UnorderedSum, KeepsInfinitiesAndNaN) {
  EXPECT_EQ(sum_of({}), 0);
  EXPECT_EQ(sum_of({1, -INFINITY, 2}), -INFINITY);
  EXPECT_TRUE(std::isnan(sum_of({INFINITY, 1, -INFINITY})));
}

}  // namespace
}  // namespace attnc::runtime
