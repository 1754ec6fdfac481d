// Random mask expressions, many to a spec, with values for their params.
#pragma once

#include <string>
#include <vector>

#include "runtime/call/param_block.h"
#include "tests/support/memory.h"

namespace attnc::test {

struct RandomMasks {
  static constexpr int kCount = 12;
  static constexpr int64_t kLength = 300;

  /// Without `inexact` functions, the reference gets every condition exactly as the kernels do.
  RandomMasks(Memory& memory, bool inexact);

  /// The int param `which` chooses among the masks.
  static runtime::ParamBlock params_for(const attnc_library& library, Memory& memory);

  std::vector<std::string> masks;
  std::string spec;  ///< Its mask and params.
};

}  // namespace attnc::test
