// Elements of any type, converted without the generated kernels.
#pragma once

#include <attnc/attnc.h>

#include <array>
#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

namespace attnc::reference {

double load(const void* data, attnc_dtype type, int64_t index);
void store(void* data, attnc_dtype type, int64_t index, double value);

inline int64_t index_of(const attnc_tensor& t, int64_t b, int64_t h, int64_t i, int64_t d) {
  return (b * t.strides[0]) + (h * t.strides[1]) + (i * t.strides[2]) + (d * t.strides[3]);
}

/// Component `d` of a row of q8_0 or q4_0.
double load_from_blocks(const void* row, attnc_dtype type, int64_t d);
/// Fills a row of `width` components with random blocks, whose values have about unit variance.
void randomise_blocks(void* row, attnc_dtype type, int64_t width, std::mt19937& random);

inline double at(const attnc_tensor& t, int64_t b, int64_t h, int64_t i, int64_t d) {
  if (t.dtype == ATTNC_Q8_0 || t.dtype == ATTNC_Q4_0)
    return load_from_blocks(static_cast<const char*>(t.data) + index_of(t, b, h, i, 0), t.dtype, d);
  return load(t.data, t.dtype, index_of(t, b, h, i, d));
}

using Index = std::array<int64_t, 4>;

inline double at(const attnc_tensor& t, const Index& n) { return at(t, n[0], n[1], n[2], n[3]); }

/// Reads the row that starts at `n`, which is much faster than `at` for each of its elements.
void load_row(const attnc_tensor& t, const Index& n, std::vector<double>& row);

/// The relative L2 error that attnc promises on unit-normal inputs.
double tolerance(attnc_dtype type, std::string_view arithmetic = "f32");

}  // namespace attnc::reference
