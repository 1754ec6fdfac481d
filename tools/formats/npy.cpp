#include "tools/formats/npy.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <charconv>
#include <cstring>
#include <map>
#include <utility>

namespace attnc::tools {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxRank = 8;

struct Header {
  attnc_dtype dtype;
  int64_t stored_size;
  bool big_endian, fortran_order;
  std::vector<int64_t> shape;
};

/// Returns the text after `'key':` in the header, which is a Python dict.
std::string_view value_of(std::string_view header, std::string_view key, std::string_view file) {
  const size_t name = header.find(key);
  const size_t start =
      name == std::string_view::npos ? name : header.find_first_not_of("'\": ", name + key.size());
  if (start == std::string_view::npos)
    throw FormatError(file, fmt::format("the .npy header has no '{}'", key));
  return header.substr(start);
}

std::vector<int64_t> parse_extents(std::string_view text, std::string_view file) {
  std::vector<int64_t> shape;
  for (size_t at = 1; text.starts_with('(') && shape.size() <= kMaxRank;) {
    at = std::min(text.find_first_not_of(", L", at), text.size());
    if (text.substr(at).starts_with(')')) return shape;
    const auto [end, error] =
        std::from_chars(text.data() + at, text.data() + text.size(), shape.emplace_back());
    if (error != std::errc()) break;
    at = end - text.data();
  }
  throw FormatError(
      file, fmt::format("the .npy header's shape is not a tuple of at most {} integers", kMaxRank));
}

Header parse_header(std::string_view text, std::string_view file) {
  static const std::map<std::string_view, attnc_dtype> kTypes = {
      {"f2", ATTNC_F16},  {"f4", ATTNC_F32}, {"f8", ATTNC_F32},
      {"b1", ATTNC_BOOL}, {"i4", kInt32},    {"i8", kInt32}};
  std::string_view descr = value_of(text, "descr", file);
  descr = descr.substr(0, descr.find_first_of("'\""));
  const auto type = kTypes.find(descr.substr(1));
  if (type == kTypes.end()) {
    throw FormatError(file, fmt::format("the array has type '{}'; save it as float32", descr));
  }
  return {type->second, descr[2] - '0', descr[0] == '>',
          value_of(text, "fortran_order", file).starts_with("True"),
          parse_extents(value_of(text, "shape", file), file)};
}

/// Maps an element's row-major index to its column-major index.
int64_t transposed(int64_t index, const std::vector<int64_t>& shape) {
  int64_t result = 0;
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    result = (result * shape[axis]) + (index % shape[axis]);
  }
  return result;
}

Array decode(const Header& header, std::string_view data, std::string_view file,
             Overflow overflow) {
  const int64_t size = size_of(header.dtype);
  if (!header.big_endian && !header.fortran_order && size == header.stored_size) {
    return {header.dtype, header.shape, std::string(data)};
  }
  Array array = Array::zeros(header.dtype, header.shape);
  for (int64_t i = 0; i * size < std::ssize(array.bytes); ++i) {
    std::array<char, 8> element{};
    data.copy(element.data(), header.stored_size,
              (header.fortran_order ? transposed(i, header.shape) : i) * header.stored_size);
    if (header.big_endian) std::reverse(element.begin(), element.begin() + header.stored_size);
    char* const to = &array.bytes[i * size];
    if (size == header.stored_size) {
      std::memcpy(to, element.data(), size);
    } else if (!(header.dtype == kInt32 ? narrow<int64_t, int32_t>
                                        : narrow<double, float>)(element.data(), to)) {
      if (overflow == Overflow::refused || header.dtype == kInt32)
        throw FormatError(file, fmt::format("element {} does not fit in 32 bits", i));
      const float extreme = element.back() & 0x80 ? -FLT_MAX : FLT_MAX;
      std::memcpy(to, &extreme, size);
    }
  }
  return array;
}

}  // namespace

Array parse_npy(std::string_view bytes, std::string_view file, Overflow overflow) {
  if (!bytes.starts_with(kMagic)) {
    throw FormatError(file, bytes.starts_with("PK")
                                ? "this is a zip archive; save one array with numpy.save"
                                : "this is not a .npy file");
  }
  const auto take = [&](size_t count, std::string_view what) {
    if (count > bytes.size()) {
      throw FormatError(
          file, fmt::format("the file is truncated: its {} needs {} bytes, and {} are left", what,
                            count, bytes.size()));
    }
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  };
  const int version = static_cast<unsigned char>(take(kMagic.size() + 2, "header")[kMagic.size()]);
  if (version < 1 || version > 3)
    throw FormatError(file, fmt::format(".npy version {} is not known", version));
  uint32_t length = 0;
  const std::string_view length_bytes = take(version == 1 ? 2 : 4, "header");
  std::memcpy(&length, length_bytes.data(), length_bytes.size());
  const Header header = parse_header(take(length, "header"), file);
  const std::optional<int64_t> size = byte_count(header.shape, header.stored_size);
  if (!size) throw FormatError(file, "the .npy header claims an impossible shape");
  return decode(header, take(*size, "data"), file, overflow);
}

Array read_npy(const std::filesystem::path& path, Overflow overflow) {
  return parse_npy(compiler::read_file(path), path.string(), overflow);
}

compiler::Draft draft_npy(const std::filesystem::path& path, const Array& array) {
  constexpr size_t kPreamble = kMagic.size() + 4;
  constexpr size_t kAlignment = 64;
  std::string header = fmt::format("{{'descr': '<f{}', 'fortran_order': False, 'shape': ({},), }}",
                                   size_of(array.dtype), fmt::join(array.shape, ", "));
  header.append(kAlignment - 1 - ((kPreamble + header.size()) % kAlignment), ' ').push_back('\n');
  const std::string version_and_length = {1, 0, static_cast<char>(header.size()),
                                          static_cast<char>(header.size() >> 8)};
  return {path, {kMagic, version_and_length, header, array.bytes}};
}

}  // namespace attnc::tools
