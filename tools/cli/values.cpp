#include "tools/cli/values.h"

#include <fmt/format.h>

#include <cerrno>
#include <cmath>
#include <cstdlib>

#include "compiler/base/files.h"
#include "dsl/language/spec.h"

namespace attnc::tools {
namespace {

/// Rewrites an integer in the one spelling that CLI11 cannot misread. Returns the fault, if any.
std::string rewrite_integer(std::string& text) {
  const bool hexadecimal = text.find_first_of("xX") != std::string::npos;
  char* end = nullptr;
  errno = 0;
  const int64_t value = std::strtoll(text.c_str(), &end, hexadecimal ? 16 : 10);
  if (text.empty() || *end != '\0') return fmt::format("'{}' is not an integer", text);
  if (errno == ERANGE) return fmt::format("{} does not fit in 64 bits", text);
  text = std::to_string(value);
  return "";
}

std::string real_fault(const std::string& text) {
  char* end = nullptr;
  errno = 0;
  const float value = std::strtof(text.c_str(), &end);
  if (text.empty() || *end != '\0') return fmt::format("'{}' is not a number", text);
  const bool lost = errno == ERANGE && (value == 0 || std::isinf(value));
  return lost ? fmt::format("{} does not fit in f32", text) : "";
}

std::string emptiness_fault(const std::string& text) {
  return text.empty() ? "the value is empty" : "";
}

}  // namespace

void check_values_strictly(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string type = option->get_type_name();
    if (option->get_expected_max() == 0 || type.starts_with(kMayBeEmpty)) continue;
    if (type.starts_with("INT") || type.starts_with("UINT")) {
      option->transform(CLI::Validator(rewrite_integer, ""));
    } else {
      option->check(type.starts_with("FLOAT") ? real_fault : emptiness_fault);
    }
  }
  for (CLI::App* subcommand : command.get_subcommands({})) check_values_strictly(*subcommand);
}

CLI::Validator input_file(const std::string& description) {
  const auto protect = [description](const std::string& path) {
    if (!path.empty()) compiler::protect(path, description);
    return std::string();
  };
  return {protect, ""};
}

std::string arithmetic_fault(const std::string& name) {
  if (dsl::parse_arithmetic(name)) return "";
  return "'" + name + "' is not an arithmetic; use f32, bf16, i16 or i8";
}

}  // namespace attnc::tools
