// One C API call, valid or not, built from a string of bytes.
#pragma once

#include <cstdint>
#include <span>

namespace attnc::test {

/// Returns whether it was answered. Throws std::logic_error if an answer is wrong, a sound call is
/// refused, or a refused call writes. A stray read or write hits a guard page or a read-only one.
bool random_call(std::span<const uint8_t> bytes);

}  // namespace attnc::test
