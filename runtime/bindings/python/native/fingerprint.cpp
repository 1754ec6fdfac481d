#include "runtime/bindings/python/native/fingerprint.h"

#include <array>
#include <cstring>
#include <functional>
#include <string_view>

namespace attnc::python {
namespace {

// Enough independent lanes to hide the latency of the multiplication.
using Lanes = std::array<uint32_t, 128>;

[[gnu::target_clones("avx512f", "avx2", "default")]]
void absorb(Lanes& __restrict lanes, const char* __restrict bytes, size_t blocks) {
  for (size_t block = 0; block < blocks; ++block) {
    for (size_t i = 0; i < lanes.size(); ++i) {
      uint32_t word = 0;
      std::memcpy(&word, bytes + (block * sizeof(Lanes)) + (i * sizeof(word)), sizeof(word));
      const uint32_t mixed = (lanes[i] ^ word) * 0x9E3779B1;
      lanes[i] = mixed ^ (mixed >> 15);
    }
  }
}

}  // namespace

uint64_t fingerprint(const void* data, size_t size) {
  const std::string_view bytes(static_cast<const char*>(data), size);
  Lanes lanes{};
  absorb(lanes, static_cast<const char*>(data), size / sizeof(Lanes));
  const std::hash<std::string_view> hash;
  return hash({reinterpret_cast<const char*>(lanes.data()), sizeof(lanes)}) +
         (3 * hash(bytes.substr(size - (size % sizeof(Lanes)))));
}

}  // namespace attnc::python
