#include "dsl/language/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

namespace attnc::dsl {
namespace {

bool continues_code_point(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

}  // namespace

Source::Source(std::string name, std::string_view text) : name_(std::move(name)) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail(0, "the file is UTF-16; save it as UTF-8");
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") text_ += text[i];
  }
}

Source Source::read(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file && !file.eof()) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
  }
  text.resize(file.gcount());
  if (text.size() > kMaxBytes) {
    throw std::runtime_error(
        fmt::format("{} is larger than the limit of {} bytes", path.string(), kMaxBytes));
  }
  return {path.string(), text};
}

size_t Source::offset_of(size_t line, size_t column) const {
  size_t offset = 0;
  for (; line > 1 && offset < text_.size(); ++offset) line -= text_[offset] == '\n' ? 1 : 0;
  for (; column > 1 && offset < text_.size(); --column) {
    ++offset;
    while (offset < text_.size() && continues_code_point(text_[offset])) ++offset;
  }
  return offset;
}

void Source::fail(size_t offset, std::string_view message) const {
  const std::string_view text = text_;
  const std::string_view before = text.substr(0, offset);
  const size_t start = before.rfind('\n') + 1;  // npos + 1 is 0
  std::string indent;
  for (const char byte : before.substr(start)) {
    if (!continues_code_point(byte)) indent += byte == '\t' ? '\t' : ' ';
  }
  throw SourceError(fmt::format("{}:{}:{}: error: {}\n  {}\n  {}^", name_,
                                std::ranges::count(before, '\n') + 1, indent.size() + 1, message,
                                text.substr(start, text.find('\n', start) - start), indent));
}

}  // namespace attnc::dsl
