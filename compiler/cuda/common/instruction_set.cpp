#include "compiler/cuda/common/instruction_set.h"

#include <stdexcept>
#include <string>

namespace attnc::compiler::cuda {

const InstructionSet& instruction_set_of(abi::Target target) {
  switch (target) {
    // Hopper's own tensor-core instructions are in sm_90a. Plain sm_90 only has other schedules.
    case abi::Target::sm_80:
    case abi::Target::sm_90: return kSm80;
    case abi::Target::sm_90a: return kSm90a;
    default: throw std::logic_error(std::string(abi::name_of(target)) + " is not a CUDA target");
  }
}

}  // namespace attnc::compiler::cuda
