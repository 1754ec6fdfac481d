// The types that tensors are stored in.
#pragma once

#include <cstdint>
#include <limits>

namespace attnc::abi {

/// Indexes the arrays of kernels in a table.
enum Type : uint8_t { kF32, kF16, kBF16, kI8, kBool, kTypeCount };

/// The largest finite value of a floating type. An i8 row times its scale is an f32.
constexpr float largest_finite(Type type) {
  if (type == kF16) return 0x1.FFCp15f;
  return type == kBF16 ? 0x1.FEp127f : std::numeric_limits<float>::max();
}

}  // namespace attnc::abi
