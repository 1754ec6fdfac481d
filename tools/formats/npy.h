// NumPy's .npy files.
#pragma once

#include <filesystem>
#include <string_view>

#include "compiler/base/files.h"
#include "tools/formats/array.h"

namespace attnc::tools {

/// What becomes of a float64 beyond float32. Masks saturate, since only -infinity hides a key.
enum class Overflow : uint8_t { refused, saturated };

/// Reads versions 1 to 3, in either byte order and either axis order: float16, float32, bool and
/// int32, and float64 and int64, which are narrowed. Throws FormatError.
Array parse_npy(std::string_view bytes, std::string_view file,
                Overflow overflow = Overflow::refused);
Array read_npy(const std::filesystem::path& path, Overflow overflow = Overflow::refused);

/// The array must be f32 or f16. The file appears when the draft is committed.
compiler::Draft draft_npy(const std::filesystem::path& path, const Array& array);

}  // namespace attnc::tools
