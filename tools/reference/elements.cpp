#include "tools/reference/elements.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace attnc::reference {

#ifdef __x86_64__
using Half = _Float16;
#else
using Half = __fp16;  // g++ 12 has no _Float16 on Arm
#endif

namespace {

/// Without F16C, the compiler's own conversion is a call that takes longer than all else.
float widen_half(uint16_t bits) {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (size_t n = 0; n < values.size(); ++n)
      values[n] = static_cast<float>(std::bit_cast<Half>(static_cast<uint16_t>(n)));
    return values;
  }();
  return table[bits];
}

template <attnc_dtype Type>
void load_strided(const void* data, int64_t first, int64_t stride, std::vector<double>& row) {
  for (int64_t d = 0; d < std::ssize(row); ++d) row[d] = load(data, Type, first + (d * stride));
}

}  // namespace

double load(const void* data, attnc_dtype type, int64_t index) {
  switch (type) {
    case ATTNC_F32: return static_cast<const float*>(data)[index];
    case ATTNC_F16: return widen_half(static_cast<const uint16_t*>(data)[index]);
    case ATTNC_BF16:
      return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[index]} << 16);
    default: return static_cast<const int8_t*>(data)[index];
  }
}

void load_row(const attnc_tensor& t, const Index& n, std::vector<double>& row) {
  row.resize(t.shape[3]);
  const int64_t first = index_of(t, n[0], n[1], n[2], 0);
  switch (t.dtype) {
    case ATTNC_F32: load_strided<ATTNC_F32>(t.data, first, t.strides[3], row); break;
    case ATTNC_F16: load_strided<ATTNC_F16>(t.data, first, t.strides[3], row); break;
    case ATTNC_BF16: load_strided<ATTNC_BF16>(t.data, first, t.strides[3], row); break;
    default:
      for (int64_t d = 0; d < t.shape[3]; ++d) row[d] = at(t, n[0], n[1], n[2], d);
  }
}

void store(void* data, attnc_dtype type, int64_t index, double value) {
  const auto single = static_cast<float>(value);
  switch (type) {
    case ATTNC_F32: static_cast<float*>(data)[index] = single; break;
    case ATTNC_F16: static_cast<Half*>(data)[index] = static_cast<Half>(single); break;
    case ATTNC_BF16:
      static_cast<uint16_t*>(data)[index] = (std::bit_cast<uint32_t>(single) + 0x7FFF) >> 16;
      break;
    default: static_cast<int8_t*>(data)[index] = static_cast<int8_t>(std::lround(value));
  }
}

double load_from_blocks(const void* row, attnc_dtype type, int64_t d) {
  const auto* const block =
      static_cast<const uint8_t*>(row) + (d / 32 * (type == ATTNC_Q8_0 ? 34 : 18));
  uint16_t half = 0;
  std::memcpy(&half, block, sizeof(half));
  const double scale = widen_half(half);
  if (type == ATTNC_Q8_0) return scale * static_cast<int8_t>(block[2 + (d % 32)]);
  const uint8_t both = block[2 + (d % 16)];
  return scale * ((d % 32 < 16 ? both % 16 : both / 16) - 8);
}

void randomise_blocks(void* row, attnc_dtype type, int64_t width, std::mt19937& random) {
  const int codes = type == ATTNC_Q8_0 ? 32 : 16;
  const double deviation = type == ATTNC_Q8_0 ? 74 : 4.6;  // of codes that are uniform
  auto* byte = static_cast<uint8_t*>(row);
  for (int64_t block = 0; block < width / 32; ++block) {
    const double size = std::uniform_real_distribution(0.5, 1.4)(random) / deviation;
    const auto scale = static_cast<Half>(static_cast<float>(random() % 2 == 0 ? size : -size));
    std::memcpy(byte, &scale, sizeof(scale));
    byte += sizeof(scale);
    for (int n = 0; n < codes; ++n) *byte++ = static_cast<uint8_t>(random());
  }
}

double tolerance(attnc_dtype type, std::string_view arithmetic) {
  if (arithmetic == "i8") return 3e-2;
  if (arithmetic == "bf16" || type == ATTNC_BF16) return 8e-3;
  if (arithmetic == "i16") return 2e-3;
  return type == ATTNC_F32 ? 1e-5 : 1e-3;
}

}  // namespace attnc::reference
