// The machine that this process runs on.
#pragma once

#include <cstdint>
#include <string>

namespace attnc::compiler {

struct Machine {
  /// The CPU's name and model number, which is how tuning files tell machines apart.
  std::string name;
  int64_t l1_bytes, l2_bytes;  ///< The sizes of one core's data caches.
};

Machine this_machine();

}  // namespace attnc::compiler
