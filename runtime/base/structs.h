// Reads the public structs, which a caller may have built with another header.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <string_view>

#include "runtime/base/error.h"

namespace attnc::runtime {

/// Fails if the caller's struct is smaller than this runtime's, or sets a field beyond it.
void check_struct_size(const void* given, size_t known_size, std::string_view name);

/// Returns a copy of a caller's struct.
template <class T>
T checked_struct(const T* given, std::string_view name) {
  check_struct_size(&non_null(given, name), sizeof(T), name);
  T known = *given;
  known.struct_size = sizeof(T);
  return known;
}

/// Null options mean all defaults.
inline attnc_options checked_options(const attnc_options* given) {
  return given ? checked_struct(given, "options") : attnc_options{sizeof(attnc_options)};
}

}  // namespace attnc::runtime
