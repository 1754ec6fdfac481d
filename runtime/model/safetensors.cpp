#include "runtime/model/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

namespace attnc::model {
namespace {

attnc_dtype read_as(const std::string& type) {
  if (type == "F64" || type == "F32") return ATTNC_F32;
  if (type == "F16") return ATTNC_F16;
  return type == "BF16" ? ATTNC_BF16 : ATTNC_NONE;
}

}  // namespace

Safetensors Safetensors::open(const std::string& path) {
  auto stream = std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!*stream) throw std::system_error(errno, std::generic_category(), "cannot read " + path);
  if (std::filesystem::is_directory(path))
    throw FormatError(path, "this is a directory; name the .safetensors file in it");
  return {std::move(stream), path};
}

Safetensors::Safetensors(std::unique_ptr<std::istream> stream, std::string file)
    : stream_(std::move(stream)), file_(std::move(file)) {
  const uint64_t file_size = stream_->seekg(0, std::ios::end).tellg();
  uint64_t length = 0;
  stream_->seekg(0).read(reinterpret_cast<char*>(&length), sizeof(length));
  if (!*stream_ || stream_->peek() != '{')
    throw FormatError(file_, "this is not a safetensors file");
  if (length > file_size - sizeof(length)) {
    throw FormatError(
        file_,
        fmt::format("the file is truncated: its header claims {} bytes, but it has {} in all",
                    length, file_size));
  }
  if (length > kMaxHeaderBytes)
    throw FormatError(file_,
                      fmt::format("the header is above the limit of {} bytes", kMaxHeaderBytes));
  std::string header(length, '\0');
  stream_->read(header.data(), std::ssize(header));
  data_start_ = sizeof(length) + length;
  parse_header(header, file_size - data_start_);
}

void Safetensors::parse_header(const std::string& text, uint64_t data_size) {
  try {
    const nlohmann::json header = nlohmann::json::parse(text, [&](int depth, auto&&...) {
      if (depth <= kMaxNesting) return true;
      throw FormatError(file_, fmt::format("the header nests deeper than {}", kMaxNesting));
    });
    for (const auto& [name, value] : header.items()) {
      if (name == "__metadata__") {
        if (!value.is_null()) value.get_to(metadata_);
        continue;
      }
      const auto& offsets = value.at("data_offsets");
      const Entry& entry =
          entries_[name] = {value.at("dtype"), value.at("shape"), offsets.at(0), offsets.at(1)};
      if (entry.begin > entry.end || entry.end > data_size) {
        throw FormatError(
            file_, fmt::format(
                       "the file is truncated: '{}' is at bytes {} to {} of its data, which has {}",
                       name, entry.begin, entry.end, data_size));
      }
    }
  } catch (const nlohmann::json::exception& error) {
    throw FormatError(file_, fmt::format("the safetensors header is malformed: {}", error.what()));
  }
}

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> names(entries_.size());
  std::ranges::transform(entries_, names.begin(), [](const auto& item) { return item.first; });
  return names;
}

bool Safetensors::holds_floats(const std::string& name) const {
  return read_as(type(name)) != ATTNC_NONE;
}

Array Safetensors::read(const std::string& name) const {
  if (!contains(name)) throw FormatError(file_, fmt::format("there is no tensor '{}'", name));
  const Entry& entry = entries_.at(name);
  if (!holds_floats(name)) {
    throw FormatError(
        file_, fmt::format("'{}' has type {}; it must be F32, F16 or BF16", name, entry.dtype));
  }
  const bool wide = entry.dtype == "F64";
  Array array = {read_as(entry.dtype), entry.shape, {}};
  const auto size = static_cast<int64_t>(entry.end - entry.begin);
  if (byte_count(entry.shape, wide ? 8 : size_of(array.dtype)) != size) {
    throw FormatError(file_, fmt::format("'{}' has {} bytes, which is not a {} array of shape {}",
                                         name, size, entry.dtype, array.shape_text()));
  }
  array.bytes.resize(size);
  stream_->seekg(static_cast<std::streamoff>(data_start_ + entry.begin))
      .read(array.bytes.data(), size);
  if (!*stream_) throw FormatError(file_, fmt::format("'{}' could not be read", name));
  if (!wide) return array;
  for (int64_t i = 0; i < size / 8; ++i) {
    if (!narrow<double, float>(&array.bytes[i * 8], &array.bytes[i * 4]))
      throw FormatError(file_, fmt::format("element {} of '{}' does not fit in f32", i, name));
  }
  array.bytes.resize(size / 2);
  return array;
}

}  // namespace attnc::model
