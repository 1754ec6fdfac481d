#include "runtime/call/arithmetic.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"

namespace attnc::runtime {

std::optional<Arithmetic> checked_arithmetic(const attnc_options& options) {
  if (!options.arithmetic) return std::nullopt;
  const auto* const named = std::ranges::find(abi::kArithmeticNames, options.arithmetic);
  require(named != abi::kArithmeticNames.end(),
          "arithmetic is '{}', but it must be f32, bf16, i16 or i8", options.arithmetic);
  return abi::kArithmetics.at(named - abi::kArithmeticNames.begin());
}

std::span<const Arithmetic> at_least_as_exact(Arithmetic permitted) {
  static constexpr std::array kOrder = {Arithmetic::i8, Arithmetic::bf16, Arithmetic::i16,
                                        Arithmetic::f32};
  return {std::ranges::find(kOrder, permitted), kOrder.end()};
}

}  // namespace attnc::runtime
