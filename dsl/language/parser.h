// Parses and type-checks the score and mask language (docs/spec.md).
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "dsl/language/expression.h"

namespace attnc::dsl {

inline constexpr int kMaxNesting = 64;
inline constexpr int kMaxNodes = 2048;

class ExpressionError : public std::runtime_error {
 public:
  ExpressionError(size_t offset, const std::string& message)
      : std::runtime_error(message), offset_(offset) {}

  /// The byte of the expression's text that the message is about.
  size_t offset() const { return offset_; }

  std::string definition;  ///< If this is not empty, the text is that of this definition.

 private:
  size_t offset_;
};

/// A named sub-expression.
struct Definition {
  std::string name, text;
};

/// Returns a tree whose root is of kind `result`, if that is given. Throws ExpressionError.
Expression parse_expression(std::string_view text, std::span<const Param> params,
                            std::optional<Kind> result,
                            std::span<const Definition> definitions = {});

/// Whether no param or definition may have this name. They hide the language's other names, so
/// that a new function never changes what an existing spec means.
bool is_reserved(std::string_view name);

}  // namespace attnc::dsl
