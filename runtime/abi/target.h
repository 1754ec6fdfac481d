// The machines that kernels are generated for, with a row for each.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "runtime/abi/arithmetic.h"

namespace attnc::abi {

/// What a machine may have. No bit implies another.
enum Feature : uint32_t {  // NOLINT(performance-enum-size)
  kX86 = 1,
  kArm = 2,
  kCuda = 4,
  kAvx2 = 8,     ///< With FMA, F16C and BMI2.
  kAvx512 = 16,  ///< F, BW, DQ and VL.
  kAvx512Vnni = 32,
  kAvx512Bf16 = 64,
  kQuickBf16 = 128,  ///< Intel's cores multiply no faster in bf16 than in f32.
};

/// The features of this CPU whose registers the system saves.
inline uint32_t cpu_features() {
#ifdef __x86_64__
  static const uint32_t features = [] {
    __builtin_cpu_init();
    const auto bit = [](Feature feature, bool has) { return has ? uint32_t{feature} : 0U; };
    return kX86 |
           bit(kAvx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                          __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2")) |
           bit(kAvx512, __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") &&
                            __builtin_cpu_supports("avx512vl")) |
           bit(kAvx512Vnni, __builtin_cpu_supports("avx512vnni")) |
           bit(kAvx512Bf16, __builtin_cpu_supports("avx512bf16")) |
           bit(kQuickBf16, __builtin_cpu_is("amd"));
  }();
  return features;
#else
  return kArm;
#endif
}

/// How a target adds the products of two words to a sum.
enum class Form : uint8_t {
  none,      ///< It lacks the arithmetic.
  separate,  ///< One instruction multiplies, and another adds.
  fused,
  biased,  ///< Fused, and the left word's bytes are unsigned.
};

/// Indexes kTargets.
// NOLINTNEXTLINE(performance-enum-size)
enum class Target : int32_t {
  x86_64,
  avx2,
  avx512,
  avx512_vnni,
  avx512_bf16,
  arm64,
  sm_80,
  sm_90,
  sm_90a
};

struct TargetRow {
  Target id;
  const char* name;
  uint32_t needs;
  // The rest concerns CPUs.
  std::string_view triple;  ///< In Halide's words, with its features.
  int lanes = 0;            ///< f32 values in a vector register.
  int registers = 0;        ///< Vector registers.
  ByArithmetic<Form> forms = {};
  uint32_t wants = 0;  ///< Without these features, the target runs only if it is named.

  constexpr bool runs_on(uint32_t features) const { return (needs & ~features) == 0; }
  int vectors_in(int width) const { return (width + lanes - 1) / lanes; }
  bool fuses(Arithmetic arithmetic) const { return forms[arithmetic] != Form::separate; }
  /// The element of a left word that stands for 0.
  int zero_point(Arithmetic arithmetic) const {
    return forms[arithmetic] == Form::biased ? 128 : 0;
  }
};

/// The last row that suits a CPU is chosen for it. Forms are in the order f32, bf16, i16, i8.
inline constexpr auto kTargets = [] {
  using enum Target;
  using enum Form;
  constexpr uint32_t kWide = kX86 | kAvx2 | kAvx512;
  // Halide has no feature for AVX-512's VNNI or bf16 alone. Only products are compiled for Zen 4,
  // and a test checks that they use nothing else of its.
  constexpr std::string_view kZen4 =
      "x86-64-linux-sse41-avx-avx2-fma-f16c-avx512-avx512_skylake-avx512_cannonlake-avx512_zen4";
  // clang-format off
  return std::to_array<TargetRow>({
      {x86_64, "x86-64", kX86,
       "x86-64-linux", 4, 16, {separate}},
      {avx2, "avx2", kX86 | kAvx2,
       "x86-64-linux-sse41-avx-avx2-fma-f16c", 8, 16, {fused, none, separate}},
      {avx512, "avx512", kWide,
       "x86-64-linux-sse41-avx-avx2-fma-f16c-avx512-avx512_skylake", 16, 32, {fused, none, separate}},
      {avx512_vnni, "avx512-vnni", kWide | kAvx512Vnni,
       kZen4, 16, 32, {fused, none, fused, biased}},
      {avx512_bf16, "avx512-bf16", kWide | kAvx512Vnni | kAvx512Bf16,
       kZen4, 16, 32, {fused, fused, fused, biased}, kQuickBf16},
      {arm64, "arm64", kArm,
       "arm-64-linux", 4, 32, {fused}},
      {sm_80, "sm_80", kCuda},
      {sm_90, "sm_90", kCuda},
      {sm_90a, "sm_90a", kCuda},
  });
  // clang-format on
}();

constexpr const TargetRow& target_of(Target id) { return kTargets.at(static_cast<size_t>(id)); }
static_assert(std::ranges::all_of(kTargets, [](auto& row) { return &target_of(row.id) == &row; }));

inline constexpr auto kTargetNames = [] {
  std::array<const char*, kTargets.size()> names{};
  std::ranges::transform(kTargets, names.begin(), &TargetRow::name);
  return names;
}();

constexpr std::string_view name_of(Target id) { return target_of(id).name; }

/// Returns a CUDA target's compute capability: 80 or 90.
constexpr int capability_of(Target id) { return id == Target::sm_80 ? 80 : 90; }

inline bool can_run(Target id) { return target_of(id).runs_on(cpu_features()); }

/// Whether a target is worth choosing for this CPU when none is named.
inline bool suits_this_cpu(Target id) {
  return can_run(id) && (target_of(id).wants & ~cpu_features()) == 0;
}

}  // namespace attnc::abi
