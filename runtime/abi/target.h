// The machines that kernels are generated for.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace attnc::abi {

/// Ordered so that a later x86 target is preferred. The two after avx512 run its f32 kernels, and
/// each adds kernels of narrower arithmetic to those of the one before.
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
inline constexpr std::array kTargetNames = {
    "x86-64", "avx2", "avx512", "avx512-vnni", "avx512-bf16", "arm64", "sm_80", "sm_90", "sm_90a"};

constexpr std::string_view name_of(Target target) {
  return kTargetNames.at(static_cast<size_t>(target));
}

/// Returns a CUDA target's compute capability: 80 or 90.
constexpr int capability_of(Target target) { return target == Target::sm_80 ? 80 : 90; }

/// Whether this CPU has a target's instructions, and the system saves its registers.
inline bool can_run(Target target) {
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  switch (target) {
    case Target::x86_64: return true;
    case Target::avx2: return avx2;
    case Target::avx512: return avx512;
    case Target::avx512_vnni: return vnni;
    case Target::avx512_bf16: return vnni && __builtin_cpu_supports("avx512bf16");
    default: return false;
  }
#else
  return target == Target::arm64;
#endif
}

/// Whether a target is worth choosing for this CPU when none is named. Intel's cores have
/// vdpbf16ps, but multiply no faster with it than in f32.
inline bool suits_this_cpu(Target target) {
#ifdef __x86_64__
  return can_run(target) && (target != Target::avx512_bf16 || __builtin_cpu_is("amd"));
#else
  return can_run(target);
#endif
}

}  // namespace attnc::abi
