// What a user asks to have generated (docs/spec.md).
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dsl/language/expression.h"
#include "dsl/language/source.h"
#include "runtime/abi/arithmetic.h"
#include "runtime/abi/types.h"

namespace attnc::dsl {

inline constexpr int kMaxHeadDim = 576;

/// How a tensor is stored. `boolean` is for masks, and the integers are for caches.
enum class DType : uint8_t { f32, f16, bf16, i8, boolean, q8_0, q4_0 };

std::string_view name_of(DType type);

constexpr abi::Type kernel_type(DType type) { return static_cast<abi::Type>(type); }
static_assert(kernel_type(DType::boolean) == abi::kBool && kernel_type(DType::q4_0) == abi::kQ4_0);

constexpr bool is_blocked(DType type) { return is_blocked(kernel_type(type)); }
constexpr bool is_quantised(DType type) { return is_quantised(kernel_type(type)); }
constexpr int bytes_of(DType type) { return unit_bytes(kernel_type(type)); }
constexpr int bytes_in(DType type, int width) {
  return static_cast<int>(bytes_in(kernel_type(type), width));
}

/// Ignores case, and knows the long names too (float32, bfloat16).
std::optional<DType> parse_dtype(std::string_view name);

/// Likewise. It also knows int16.
std::optional<abi::Arithmetic> parse_arithmetic(std::string_view name);

struct HeadShape {
  /// The general kernel has this for both dimensions, and learns the real ones at run time.
  static constexpr int kAny = 0;

  int dim = kAny;
  int value_dim = kAny;

  bool has_whole_blocks() const { return dim % abi::kBlock == 0 && value_dim % abi::kBlock == 0; }
  auto operator<=>(const HeadShape&) const = default;
};

struct Spec {
  std::string name;
  std::vector<HeadShape> heads;     ///< Sorted and distinct, like the two lists below.
  std::vector<DType> dtypes;        ///< The types of queries and outputs.
  std::vector<DType> cache_dtypes;  ///< The types of keys and values, which include `dtypes`.
  std::vector<Param> params;        ///< In the order of the file.
  Expression score;                 ///< This and `mask` are empty if the spec has none.
  Expression mask;
  bool minus_inf_hides = false;              ///< Whether a `score` of -infinity hides its key.
  bool backward = false;                     ///< Whether the CPU targets get a backward pass.
  std::vector<abi::Arithmetic> arithmetics;  ///< As listed, so empty if the spec has no such key.

  /// Whether the CPU targets that can use an arithmetic get kernels for it.
  bool wants(abi::Arithmetic arithmetic) const;
};

/// Throws SourceError.
Spec parse_spec(const Source& source);

}  // namespace attnc::dsl
