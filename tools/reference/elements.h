// Single elements of any type, converted without the generated kernels.
#pragma once

#include <attnc/attnc.h>

#include <array>
#include <cstdint>
#include <string_view>

namespace attnc::reference {

double load(const void* data, attnc_dtype type, int64_t index);
void store(void* data, attnc_dtype type, int64_t index, double value);

inline int64_t index_of(const attnc_tensor& t, int64_t b, int64_t h, int64_t i, int64_t d) {
  return (b * t.strides[0]) + (h * t.strides[1]) + (i * t.strides[2]) + (d * t.strides[3]);
}

inline double at(const attnc_tensor& t, int64_t b, int64_t h, int64_t i, int64_t d) {
  return load(t.data, t.dtype, index_of(t, b, h, i, d));
}

using Index = std::array<int64_t, 4>;

inline double at(const attnc_tensor& t, const Index& n) { return at(t, n[0], n[1], n[2], n[3]); }

/// The relative L2 error that attnc promises on unit-normal inputs.
double tolerance(attnc_dtype type, std::string_view arithmetic = "f32");

}  // namespace attnc::reference
