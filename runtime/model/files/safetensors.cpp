#include "runtime/model/files/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>
#include <utility>

namespace attnc::model {
namespace {

/// Returns 0 for a type that the format lacks.
uint64_t bits_of(const std::string& type) {
  static const std::map<std::string, uint64_t> kBits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E4M3FNUZ", 8},
      {"F8_E8M0", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},        {"BF16", 16},
      {"I32", 32},    {"U32", 32},    {"F32", 32},    {"C64", 64},        {"F64", 64},
      {"I64", 64},    {"U64", 64}};
  return kBits.contains(type) ? kBits.at(type) : 0;
}

bool is_list_of_sizes(const nlohmann::json& value) {
  return value.is_array() && std::ranges::all_of(value, &nlohmann::json::is_number_unsigned);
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
  if (!*stream_ || (stream_->peek() != '{' && stream_->peek() > ' '))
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
  parse_header(header);
  check_layout(file_size - data_start_);
}

void Safetensors::require(bool holds, std::string_view fault) const {
  if (!holds)
    throw FormatError(file_, fmt::format("the safetensors header is malformed: {}", fault));
}

// Each entry is taken as it ends, since a finished object would have lost its repeated keys.
void Safetensors::parse_header(const std::string& text) try {
  using Event = nlohmann::json::parse_event_t;
  const std::string metadata = "__metadata__";
  std::string name;
  std::set<std::string> fields;
  int metadata_count = 0;
  const auto visit = [&](int depth, Event event, const nlohmann::json& value) {
    if (event == Event::object_start || event == Event::array_start) {
      require(depth < kMaxNesting, "it nests too deeply");
      require(depth > 0 || event == Event::object_start, "it is not an object");
    } else if (event == Event::key && depth == 1) {
      name = value;
      fields.clear();
    } else if (event == Event::key && depth == 2 && name != metadata) {
      const bool is_read = value == "dtype" || value == "shape" || value == "data_offsets";
      require(!is_read || fields.insert(value).second, "a tensor has a field twice");
    } else if (depth == 1 && name == metadata) {
      require(++metadata_count == 1, "it has __metadata__ twice");
      if (!value.is_null()) value.get_to(metadata_);
    } else if (depth == 1) {
      add_entry(name, value);
      return false;
    }
    return true;
  };
  require(text.find('\0') == std::string::npos, "it has a null character");
  require(nlohmann::json::parse(text, visit).is_object(), "it is not an object");
} catch (const nlohmann::json::exception& error) {
  require(false, error.what());
}

// The library's parser also takes the fields as a list, and a type as the key of an object.
void Safetensors::add_entry(const std::string& name, const nlohmann::json& value) {
  const auto field = [&](const char* key, size_t place) -> const nlohmann::json& {
    return value.is_array() && value.size() == 3 ? value.at(place) : value.at(key);
  };
  const nlohmann::json& type = field("dtype", 0);
  const nlohmann::json& shape = field("shape", 1);
  const nlohmann::json& offsets = field("data_offsets", 2);
  require(is_list_of_sizes(shape) && is_list_of_sizes(offsets) && offsets.size() == 2,
          fmt::format("'{}' needs a shape and two data_offsets, in whole numbers", name));
  const bool is_key = type.is_object() && type.size() == 1 && type.front().is_null();
  const std::string dtype = is_key ? type.begin().key() : type.get<std::string>();
  require(bits_of(dtype) > 0, fmt::format("'{}' has the unknown type {}", name, dtype));
  entries_[name] = {dtype, shape, offsets[0], offsets[1]};
}

// The tensors must fill the data, with no gap and no overlap.
void Safetensors::check_layout(uint64_t data_size) const {
  std::multimap<std::pair<uint64_t, uint64_t>, std::string> places;
  for (const auto& [name, entry] : entries_) {
    places.emplace(std::pair(entry.begin, entry.end), name);
    uint64_t bits = 1;
    bool overflows = false;
    for (const uint64_t extent : entry.shape)
      overflows |= __builtin_mul_overflow(bits, extent, &bits);
    overflows |= __builtin_mul_overflow(bits, bits_of(entry.dtype), &bits);
    if (overflows || entry.begin > entry.end || bits % 8 != 0 ||
        bits / 8 != entry.end - entry.begin) {
      throw FormatError(
          file_, fmt::format("'{}' has {} bytes, which is not a {} array of shape [{}]", name,
                             static_cast<int64_t>(entry.end - entry.begin), entry.dtype,
                             fmt::join(entry.shape, ", ")));
    }
  }
  uint64_t filled = 0;
  for (const auto& [place, name] : places) {
    if (place.first != filled) {
      throw FormatError(
          file_,
          fmt::format("'{}' starts at byte {} of the data, but the tensors before it end at {}",
                      name, place.first, filled));
    }
    filled = place.second;
  }
  if (filled == data_size) return;
  throw FormatError(file_,
                    fmt::format("the file is {}: its tensors take {} bytes, but it has {} for them",
                                filled > data_size ? "truncated" : "too long", filled, data_size));
}

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> names(entries_.size());
  std::ranges::transform(entries_, names.begin(), [](const auto& item) { return item.first; });
  return names;
}

const Safetensors::Entry& Safetensors::entry(const std::string& name) const {
  if (!contains(name)) throw FormatError(file_, fmt::format("there is no tensor '{}'", name));
  return entries_.at(name);
}

std::string Safetensors::bytes(const std::string& name) const {
  std::string bytes(entry(name).end - entry(name).begin, '\0');
  stream_->seekg(static_cast<std::streamoff>(data_start_ + entry(name).begin))
      .read(bytes.data(), std::ssize(bytes));
  if (!*stream_) throw FormatError(file_, fmt::format("'{}' could not be read", name));
  return bytes;
}

attnc_dtype Safetensors::float_type(const std::string& name) const {
  const std::string& type = entry(name).dtype;
  if (type == "F64" || type == "F32") return ATTNC_F32;
  if (type == "F16") return ATTNC_F16;
  if (type == "BF16") return ATTNC_BF16;
  throw Refusal(file_, fmt::format("'{}' has type {}, but attnc does not read quantised weights; "
                                   "it must be F32, F16 or BF16",
                                   name, type));
}

Array Safetensors::read(const std::string& name) const {
  Array array = {float_type(name), shape(name), bytes(name)};
  if (entry(name).dtype != "F64") return array;
  const int64_t size = std::ssize(array.bytes);
  for (int64_t i = 0; i < size / 8; ++i) {
    if (!narrow<double, float>(&array.bytes[i * 8], &array.bytes[i * 4]))
      throw FormatError(file_, fmt::format("element {} of '{}' does not fit in f32", i, name));
  }
  array.bytes.resize(size / 2);
  return array;
}

}  // namespace attnc::model
