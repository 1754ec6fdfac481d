// A dense array in memory, as the file formats hold them.
#pragma once

#include <attnc/attnc.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace attnc::model {

/// A file is broken, or holds something that attnc has no use for.
class FormatError : public std::runtime_error {
 public:
  FormatError(std::string_view file, std::string_view cause)
      : std::runtime_error(std::string(file).append(": ").append(cause)) {}
};

/// The file is sound, but attnc does not offer what it describes.
class Refusal : public FormatError {
 public:
  using FormatError::FormatError;
};

/// Array params may be int32, which is not among the types of attnc's tensors.
inline constexpr attnc_dtype kInt32 = -1;

/// The elements are row-major and little-endian.
struct Array {
  attnc_dtype dtype = ATTNC_F32;
  std::vector<int64_t> shape;
  std::string bytes;

  static Array zeros(attnc_dtype dtype, std::vector<int64_t> shape);
  std::string shape_text() const;

  /// Returns a view with leading extents of 1 added. The array must have at most four dimensions.
  attnc_tensor tensor() const;
};

int64_t size_of(attnc_dtype dtype);

/// Returns an array's size in bytes, or nothing if an extent is negative or the size overflows.
std::optional<int64_t> byte_count(const std::vector<int64_t>& shape, int64_t element_size);

/// Converts an element of 64 bits, and returns whether it fits.
template <class Wide, class Narrow>
bool narrow(const char* from, char* to) {
  Wide wide;
  std::memcpy(&wide, from, sizeof(wide));
  const auto narrowed = static_cast<Narrow>(wide);
  std::memcpy(to, &narrowed, sizeof(narrowed));
  if constexpr (std::is_integral_v<Wide>) return narrowed == wide;
  return std::isinf(narrowed) == std::isinf(wide);
}

}  // namespace attnc::model
