// The instructions that each CUDA target's kernels are compiled to.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/abi/kernel_abi.h"

namespace attnc::compiler::cuda {

/// GPUs whose tensor cores are programmed in the same way. Each family's lowering has a folder in
/// compiler/cuda/tile.
enum class Family : uint8_t { sm80, sm90 };

struct InstructionSet {
  std::string_view name;    ///< The PTX target, such as "sm_80".
  std::string_view halide;  ///< Halide's feature for that target.
  std::string_view ptx;     ///< LLVM's feature for the version of PTX.
  Family family;
};

/// Every supported GPU runs these instructions.
inline constexpr InstructionSet kSm80 = {"sm_80", "cuda_capability_80", "+ptx78", Family::sm80};
inline constexpr InstructionSet kSm90a = {"sm_90a", "", "+ptx80", Family::sm90};

/// Targets that have the same instruction set share the kernels whose schedules agree.
const InstructionSet& instruction_set_of(abi::Target target);

}  // namespace attnc::compiler::cuda
