// Parses and type-checks the score and mask language (docs/spec.md).
#pragma once

#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "dsl/language/expression.h"

namespace attnc::dsl {

inline constexpr int kMaxNesting = 64;
inline constexpr int kMaxNodes = 512;

class ExpressionError : public std::runtime_error {
 public:
  ExpressionError(size_t offset, const std::string& message)
      : std::runtime_error(message), offset_(offset) {}

  /// The byte of the expression's text that the message is about.
  size_t offset() const { return offset_; }

 private:
  size_t offset_;
};

/// Returns a tree whose root is of kind `result`, or throws ExpressionError.
Expression parse_expression(std::string_view text, std::span<const Param> params, Kind result);

/// Whether the language gives `name` a meaning of its own.
bool is_builtin(std::string_view name);

}  // namespace attnc::dsl
