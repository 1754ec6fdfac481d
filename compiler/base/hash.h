// A hash that files store, so it must not change.
#pragma once

#include <cstdint>
#include <string_view>

namespace attnc::compiler {

/// 64-bit FNV-1a.
constexpr uint64_t hash_of(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

}  // namespace attnc::compiler
