// The text of a file that a user wrote, and errors that point into it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>

namespace attnc::dsl {

/// `what()` reads "file:line:column: error: ...", then the line and a caret.
class SourceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Source {
 public:
  static constexpr size_t kMaxBytes = size_t{1} << 20;

  /// Drops a byte-order mark and turns CRLF into LF. Throws SourceError for UTF-16.
  Source(std::string name, std::string_view text);
  static Source read(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  const std::string& text() const { return text_; }

  /// Returns the byte offset of a line and column, both counted from 1. Columns count code points.
  size_t offset_of(size_t line, size_t column) const;

  [[noreturn]] void fail(size_t offset, std::string_view message) const;

 private:
  std::string name_;
  std::string text_;
};

}  // namespace attnc::dsl
