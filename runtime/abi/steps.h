// The optional steps between a dot product and its exponential.
//
// dsl::Attention gives each step its value and derivative, and runtime::Problem says when it is
// taken and with what argument. The CPU's kernels, the backward pass and CUDA follow from those.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace attnc::abi {

// NOLINTNEXTLINE(performance-enum-size): these are the bits of Steps::taken.
enum Step : int32_t {
  kScale = 1,
  kSoftcap = 2,
  kMask = 4,   ///< The spec's.
  kScore = 8,  ///< The spec's.
  kAlibi = 16,
  kBias = 32,  ///< The dense mask.
  kBand = 64,  ///< Causality, the window and the length.
};

struct Steps {
  static constexpr size_t kCapacity = 9;
  static constexpr size_t index_of(Step step) { return std::countr_zero<uint32_t>(step); }

  void take(Step step, float argument = 0) {
    taken |= step;
    arguments.at(index_of(step)) = argument;
  }

  int32_t taken;
  std::array<float, kCapacity> arguments;  ///< Each step may have one.
};

}  // namespace attnc::abi
