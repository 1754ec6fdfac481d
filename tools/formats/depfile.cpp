#include "tools/formats/depfile.h"

#include <fmt/format.h>

#include <stdexcept>
#include <string_view>

namespace attnc::tools {
namespace {

std::string spelling_of(char c, DepfileReader reader, bool in_target) {
  std::string plain(1, c);
  if (c == '$') return "$$";
  if (c == ' ' || c == '#' || c == ':') return "\\" + plain;
  if (reader == DepfileReader::ninja) return plain;
  // Make looks for these two before it expands the line, so a function call hides them.
  if (c == '=') return "$(strip =)";
  if (c == ';') return "\\$(strip ;)";
  const std::string_view special = in_target ? "*?[%" : "*?[|";
  return special.find(c) == std::string_view::npos ? plain : "\\" + plain;
}

std::string escaped(const std::filesystem::path& path, DepfileReader reader, bool in_target) {
  const std::string text = std::filesystem::absolute(path).string();
  const bool for_make = reader == DepfileReader::make;
  const size_t bad = text.find_first_of(for_make ? "\\\t\r\n" : "\\\t\r\n;*?|<>^`");
  if (bad != std::string::npos) {
    throw std::invalid_argument(
        fmt::format("a rule for {} cannot hold the path {:?}, because of its {:?}",
                    for_make ? "Make" : "Ninja", text, text[bad]));
  }
  // Make drops the backslash of "\%" when it expands a wildcard, and then sees a pattern rule.
  if (for_make && in_target && text.find('%') != std::string::npos &&
      text.find_first_of("*?[") != std::string::npos) {
    throw std::invalid_argument(fmt::format(
        "a rule for Make cannot have the target {:?}, because it has both '%' and a wildcard",
        text));
  }
  std::string result;
  for (const char c : text) result += spelling_of(c, reader, in_target);
  return result;
}

}  // namespace

std::string depfile_rule(const std::filesystem::path& target,
                         const std::vector<std::string>& inputs, DepfileReader reader) {
  std::string rule = escaped(target, reader, true) + ":";
  for (const std::string& input : inputs) rule += " " + escaped(input, reader, false);
  return rule + "\n";
}

}  // namespace attnc::tools
