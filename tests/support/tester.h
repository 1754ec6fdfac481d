// The one tester of attention kernels.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <attnc/attnc.hpp>
#include <limits>
#include <string>

#include "dsl/spec.h"
#include "tests/support/memory.h"

namespace attnc::test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct Sizes {
  int64_t batch = 1, heads = 1, kv_heads = heads;
  int64_t q = 1, kv = q;
  int64_t dim = 64, value_dim = dim;
  attnc_dtype type = ATTNC_F32, cache = type;
  Layout layout = Layout::bhsd;
};

/// Unit-normal inputs, and outputs that hold NaN.
AttentionArgs make_args(Memory& memory, const Sizes& sizes);

/// A random problem with a random choice of every option of contiguous keys.
AttentionArgs random_args(Memory& memory);

/// Runs through a plan, with a guard page behind the workspace too.
void run(const AttentionArgs& args, const Options& options);

/// The message of the call's failure, which must have this status.
std::string error_of(attnc_status actual, attnc_status expected = ATTNC_INVALID_ARGUMENT);

/// Runs each test on every target that this CPU has.
class EveryTarget : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override;

  /// Runs, and compares the output and the log-sum-exp with the reference.
  testing::AssertionResult matches_reference(const AttentionArgs& args, const dsl::Spec& spec = {});

  Memory memory;
  Options options;
};

// NOLINTBEGIN(bugprone-macro-parentheses): it names a class.
#define ATTNC_ON_EVERY_TARGET(Suite)                                             \
  class Suite : public ::attnc::test::EveryTarget {};                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("x86-64", "avx2", "avx512"), \
                           [](auto& info) { return info.index == 0 ? "x86_64" : info.param; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace attnc::test
