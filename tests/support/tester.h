// The one tester of attention kernels.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <attnc/attnc.hpp>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/emit/options.h"
#include "dsl/language/spec.h"
#include "runtime/abi/kernel_abi.h"
#include "tests/support/gpu.h"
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

/// How many random cases to run. Slow builds set ATTNC_TEST_PERCENT to run a part of them.
uint32_t seeds(uint32_t all);

inline constexpr double kCacheQuantum = 0.04;

/// Unit-normal inputs, and outputs that hold NaN. An int8 cache has unit variance too, but its
/// scales are themselves normal, with the deviation kCacheQuantum.
AttentionArgs make_args(Memory& memory, const Sizes& sizes);

/// A random problem with a random choice of every option of contiguous keys. If `narrow` is f16 or
/// bf16, the problem is of that type and suits tensor cores.
AttentionArgs random_args(Memory& memory, attnc_dtype narrow = ATTNC_F32);

/// Gives each query `count` random indices, of which some are -1.
void choose_keys(Memory& memory, AttentionArgs& args, int64_t count);

/// A unit-normal d_out, and room that holds NaN for every gradient that `args` has.
GradientArgs make_gradients(Memory& memory, const AttentionArgs& args,
                            Layout layout = Layout::bhsd);

/// Runs through a plan, with a guard page behind the workspace too.
void run(const AttentionArgs& args, const Options& options);
void run(const AttentionArgs& args, const GradientArgs& gradients, const Options& options);

/// The message of the call's failure, which must have this status.
std::string error_of(attnc_status actual, attnc_status expected = ATTNC_INVALID_ARGUMENT);

/// Runs each test on a target, if this CPU has it. "cuda" is the Halide kernel of a GPU, and
/// "cuda_f16" and "cuda_bf16" are its tensor cores, and with "_90a" those of sm_90a. "avx2_i16" is
/// that target with that arithmetic. A CPU without the instructions of bf16 or i8 runs their
/// kernels as compiled for AVX2. "avx2_short" takes the short schedule wherever it can. Neither
/// "avx2_staged" nor a narrow arithmetic ever does, so that small cases reach their kernels too.
class OnTarget : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override;

  bool on_gpu() const { return gpu.has_value(); }
  bool on_tensor_cores() const { return type != ATTNC_F32; }
  bool is_narrow() const { return arithmetic != abi::Arithmetic::f32; }
  /// The error that the manual allows a result of this type, in the test's arithmetic.
  double bound(attnc_dtype result) const;

  /// The options that generate a library of the test's own for its CPU target.
  compiler::GenerateOptions generating() const;

  /// As `make_args`. On tensor cores, f32 becomes their type, and a tiny head their smallest.
  AttentionArgs make(Sizes sizes);

  /// Runs, and compares the output and the log-sum-exp with the reference.
  testing::AssertionResult matches_reference(const AttentionArgs& args, const dsl::Spec& spec = {});
  /// Runs both passes, and compares the gradients too.
  testing::AssertionResult matches_reference(const AttentionArgs& args,
                                             const GradientArgs& gradients,
                                             const dsl::Spec& spec = {});

  std::optional<GpuScope> gpu;
  attnc_dtype type = ATTNC_F32;
  abi::Arithmetic arithmetic = abi::Arithmetic::f32;
  /// The bounds are for unit-normal inputs. A narrow arithmetic's error grows with their spread,
  /// and a test with more of that says by how much. It does not change the bounds of f32.
  double spread = 1;
  Memory memory;
  Options options;
  /// The CPU target whose kernels run. `options.target` names the instructions that they are in.
  std::string target;

 private:
  void set_up_gpu(std::string_view name);
  void set_up_cpu(std::string_view parameter);
  void end_short_schedule_at(int32_t size);

  int64_t smallest_dim_ = 0;
  attnc_library library_{};
  abi::TargetKernels kernels_{};
  std::vector<abi::HeadKernels> heads_;
};

std::string test_name_of(std::string parameter);

// NOLINTBEGIN(bugprone-macro-parentheses): it names a class.
#define ATTNC_ON(Suite, ...)                                                             \
  class Suite : public ::attnc::test::OnTarget {};                                       \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), [](const auto& info) { \
    return ::attnc::test::test_name_of(info.param);                                      \
  })
#ifdef __x86_64__
#define ATTNC_CPUS "x86-64", "avx2", "avx512"
#define ATTNC_SCHEDULES "avx2_staged", "avx512_staged", "avx2_short"
#define ATTNC_NARROW \
  "avx2_i16", "avx512_i16", "avx512-vnni_i16", "avx512-vnni_i8", "avx512-bf16_bf16"
#else
#define ATTNC_CPUS "arm64"
#define ATTNC_SCHEDULES "arm64_staged"
#define ATTNC_NARROW "avx2_i16"  // which is skipped
#endif
#define ATTNC_GPUS "cuda", "cuda_f16", "cuda_bf16", "cuda_90a_f16", "cuda_90a_bf16"
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace attnc::test
