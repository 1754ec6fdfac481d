#include "runtime/base/structs.h"

#include <algorithm>

namespace attnc::runtime {

void check_struct_size(const void* given, size_t known_size, std::string_view name) {
  constexpr size_t kLargestPlausible = 4096;
  const size_t size = *static_cast<const size_t*>(given);
  require(size >= known_size && size <= kLargestPlausible && size % alignof(size_t) == 0,
          "{}.struct_size is {}, but the struct has {} bytes; start it with its _INIT macro, and "
          "compile with this release's header",
          name, size, known_size);
  const auto* bytes = static_cast<const char*>(given);
  if (std::any_of(bytes + known_size, bytes + size, [](char byte) { return byte != 0; })) {
    unsupported("{} sets a field that attnc {} does not know; link a newer attnc", name,
                attnc_version());
  }
}

}  // namespace attnc::runtime
