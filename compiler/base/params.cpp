#include "compiler/base/params.h"

#include <bit>
#include <cstdint>
#include <cstring>

#include "runtime/abi/kernel_abi.h"

namespace attnc::compiler {

size_t param_offset(const std::vector<dsl::Param>& params, size_t index) {
  using Array = abi::Param::Array;
  const auto aligned = [](size_t offset, size_t to) { return (offset + to - 1) / to * to; };
  size_t offset = 0;
  size_t alignment = 1;
  for (size_t i = 0; i < params.size(); ++i) {
    const bool array = params[i].rank > 0;
    if (array) alignment = alignof(Array);
    offset = aligned(offset, array ? alignof(Array) : sizeof(int32_t));
    if (i == index) return offset;
    offset += array ? Array::field_size(params[i].rank) : sizeof(int32_t);
  }
  return aligned(offset, alignment);
}

std::vector<std::byte> default_params(const std::vector<dsl::Param>& params) {
  std::vector<std::byte> bytes(param_offset(params, params.size()));
  for (size_t i = 0; i < params.size(); ++i) {
    const double value = params[i].default_value;
    const auto bits = params[i].kind == dsl::Kind::real
                          ? std::bit_cast<int32_t>(static_cast<float>(value))
                          : static_cast<int32_t>(value);
    std::memcpy(&bytes[param_offset(params, i)], &bits, sizeof(bits));
  }
  return bytes;
}

}  // namespace attnc::compiler
