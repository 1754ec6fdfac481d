// The types that tensors are stored in.
#pragma once

#include <cstdint>
#include <limits>

namespace attnc::abi {

/// Indexes the arrays of kernels in a table.
enum Type : uint8_t { kF32, kF16, kBF16, kI8, kBool, kQ8_0, kQ4_0, kTypeCount };

/// A row of q8_0 or q4_0 is a run of blocks, laid out as ggml's are. A block is an f16 scale, and
/// then the codes of kBlock components.
inline constexpr int kBlock = 32;
inline constexpr int kScaleBytes = 2;

constexpr bool is_blocked(Type type) { return type == kQ8_0 || type == kQ4_0; }
constexpr bool is_quantised(Type type) { return type == kI8 || is_blocked(type); }

/// The bytes that an element takes, or 1 for a type in blocks, whose strides count bytes.
constexpr int unit_bytes(Type type) {
  if (type == kF32) return 4;
  return type == kF16 || type == kBF16 ? 2 : 1;
}

/// The bytes that `width` components take, which are whole blocks if the type has those.
constexpr int64_t bytes_in(Type type, int64_t width) {
  if (!is_blocked(type)) return width * unit_bytes(type);
  return width / kBlock * (kScaleBytes + (type == kQ8_0 ? kBlock : kBlock / 2));
}

/// The largest finite value of a floating type. An integer times its scale is an f32.
constexpr float largest_finite(Type type) {
  if (type == kF16) return 0x1.FFCp15f;
  return type == kBF16 ? 0x1.FEp127f : std::numeric_limits<float>::max();
}

}  // namespace attnc::abi
