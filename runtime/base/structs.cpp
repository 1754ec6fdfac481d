#include "runtime/base/structs.h"

#include <algorithm>
#include <cstring>

namespace attnc::runtime {

void copy_known_fields(const void* given, void* known, size_t first_size, size_t known_size,
                       std::string_view name) {
  constexpr size_t kLargestPlausible = 4096;
  const size_t size = *static_cast<const size_t*>(given);
  require(size >= first_size && size <= kLargestPlausible && size % alignof(size_t) == 0,
          "{}.struct_size is {}, but the struct has {} bytes; start it with its _INIT macro", name,
          size, known_size);
  const size_t shared = std::min(size, known_size);
  const auto* bytes = static_cast<const char*>(given);
  if (std::any_of(bytes + shared, bytes + size, [](char byte) { return byte != 0; })) {
    unsupported("{} sets a field that attnc {} does not know; link a newer attnc", name,
                attnc_version());
  }
  std::memcpy(known, given, shared);
}

}  // namespace attnc::runtime
