#include "runtime/bindings/ggml/permissions.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <stdexcept>

namespace attnc::ggml {
namespace {

std::string variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value ? value : "";
}

// Unlike strtof, from_chars does not depend on the locale that the host has set.
float tolerance_of(const std::string& text) {
  float value = 0;
  const char* const end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, value);
  if (!text.empty() && (error != std::errc() || rest != end))
    throw std::runtime_error("ATTNC_TOLERANCE is '" + text +
                             "'; it must be a number, such as 0.01");
  return value;
}

/// Makes a plan, so that the runtime checks these values and ATTNC_TARGET.
Permissions checked(Permissions given) {
  AttentionArgs args;
  args.q = args.k = args.v = args.out = attnc_bhsd(nullptr, ATTNC_F32, 1, 1, 1, 64);
  args.tolerance = given.tolerance;
  const Plan plan(args, given.options());
  return given;
}

}  // namespace

Options Permissions::options() const {
  Options options;
  options.arithmetic = arithmetic.empty() ? nullptr : arithmetic.c_str();
  return options;
}

std::string Permissions::describe_tolerance() const {
  if (tolerance == 0) return {};
  std::array<char, 32> text{};
  char* const end = std::to_chars(text.data(), text.data() + text.size(), tolerance).ptr;
  return ", tolerance=" + std::string(text.data(), end);
}

const Permissions& permissions() {
  static const Permissions given =
      checked({variable("ATTNC_ARITHMETIC"), tolerance_of(variable("ATTNC_TOLERANCE"))});
  return given;
}

}  // namespace attnc::ggml
