// The types that products are computed in, whatever types the tensors are stored in.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace attnc::abi {

enum class Arithmetic : uint8_t { f32, bf16, i16, i8 };

inline constexpr std::array kArithmetics = {Arithmetic::f32, Arithmetic::bf16, Arithmetic::i16,
                                            Arithmetic::i8};
inline constexpr std::array<std::string_view, 4> kArithmeticNames = {"f32", "bf16", "i16", "i8"};

constexpr std::string_view name_of(Arithmetic arithmetic) {
  return kArithmeticNames.at(static_cast<size_t>(arithmetic));
}

constexpr bool is_integer(Arithmetic arithmetic) { return arithmetic >= Arithmetic::i16; }

/// A product's operands are 32-bit *words*, each with this many consecutive terms of the sum. So
/// every arithmetic has the same loops, and a narrower one takes fewer steps through them.
constexpr int per_word(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::f32) return 1;
  return arithmetic == Arithmetic::i8 ? 4 : 2;
}

template <class T>
struct ByArithmetic {
  constexpr T& operator[](Arithmetic a) { return items[static_cast<size_t>(a)]; }
  constexpr const T& operator[](Arithmetic a) const { return items[static_cast<size_t>(a)]; }

  std::array<T, kArithmetics.size()> items;
};

}  // namespace attnc::abi
