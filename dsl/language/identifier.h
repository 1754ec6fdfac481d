// Names from a spec become names in a C header, so they must be harmless there.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace attnc::dsl {

/// Returns why `name` cannot be a C and C++ identifier, or nothing if it can.
std::optional<std::string> identifier_fault(std::string_view name);

/// Whether C or C++ gives `name` a meaning, so that a struct cannot have it as a field.
bool is_reserved_in_c(std::string_view name);

/// Folds the case of a name that users may write either way.
std::string lower_case(std::string_view text);

}  // namespace attnc::dsl
