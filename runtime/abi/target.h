// The machines that kernels are generated for.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace attnc::abi {

/// Ordered so that a later x86 target is preferred.
// NOLINTNEXTLINE(performance-enum-size)
enum class Target : int32_t { x86_64, avx2, avx512, arm64, sm_80, sm_90 };
inline constexpr std::array kTargetNames = {"x86-64", "avx2", "avx512", "arm64", "sm_80", "sm_90"};

constexpr std::string_view name_of(Target target) {
  return kTargetNames.at(static_cast<size_t>(target));
}

/// Whether this CPU has a target's instructions, and the system saves its registers.
inline bool can_run(Target target) {
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2");
  switch (target) {
    case Target::x86_64: return true;
    case Target::avx2: return avx2;
    case Target::avx512:
      return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    default: return false;
  }
#else
  return target == Target::arm64;
#endif
}

}  // namespace attnc::abi
