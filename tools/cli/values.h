// Makes every option read its value as the user meant it, or refuse it.
#pragma once

#include <CLI/CLI.hpp>

#include <string>

namespace attnc::tools {

/// The type name of an option that may be given an empty text.
inline constexpr const char* kMayBeEmpty = "[TEXT]";

/// Left alone, CLI11 reads 010 as octal and an empty number as 0, and saturates what is too large.
/// An empty path would pass for an option that was not given. Call this after adding all options.
void check_values_strictly(CLI::App& command);

/// Marks an option as a file that is read, so that no output can replace it.
CLI::Validator input_file(const std::string& description);

/// Says why `name` is no arithmetic, or returns an empty text.
std::string arithmetic_fault(const std::string& name);

}  // namespace attnc::tools
