// Floating-point values in registers.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace attnc::emulator {

inline float from_f32(uint64_t x) { return std::bit_cast<float>(static_cast<uint32_t>(x)); }
inline float from_bf16(uint64_t x) { return from_f32(x << 16); }
inline float from_f16(uint64_t x) { return std::bit_cast<_Float16>(static_cast<uint16_t>(x)); }

inline uint64_t to_f32(float x) { return std::bit_cast<uint32_t>(x); }
inline uint64_t to_f16(float x) { return std::bit_cast<uint16_t>(static_cast<_Float16>(x)); }
inline uint64_t to_bf16(float x) {
  const uint64_t bits = to_f32(x);
  return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

}  // namespace attnc::emulator
