#include "dsl/language/identifier.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace attnc::dsl {
namespace {

constexpr size_t kMaxLength = 64;

// Keywords, and the macros that compilers and the standard headers commonly define.
constexpr std::string_view kReserved =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t"
    " char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr"
    " constinit continue decltype default delete do double dynamic_cast else enum explicit export"
    " extern false float for friend goto if inline int long mutable namespace new noexcept not"
    " not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires"
    " restrict return short signed sizeof static static_assert static_cast struct switch template"
    " this thread_local throw true try typedef typeid typename typeof union unsigned using virtual"
    " void volatile wchar_t while xor xor_eq NULL EOF NAN INFINITY errno linux unix int32_t ";

}  // namespace

std::optional<std::string> identifier_fault(std::string_view name) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  if (name.empty() || std::isalpha(static_cast<unsigned char>(name[0])) == 0 ||
      !std::ranges::all_of(name, is_word)) {
    return "must be a letter followed by letters, digits and underscores";
  }
  if (name.size() > kMaxLength) return fmt::format("must have at most {} characters", kMaxLength);
  return std::nullopt;
}

bool is_reserved_in_c(std::string_view name) {
  return kReserved.find(fmt::format(" {} ", name)) != std::string_view::npos;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

}  // namespace attnc::dsl
