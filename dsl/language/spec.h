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

namespace attnc::dsl {

inline constexpr int kMaxHeadDim = 576;

/// How a tensor is stored. `i8` is for caches, and `boolean` for masks.
enum class DType : uint8_t { f32, f16, bf16, i8, boolean };

std::string_view name_of(DType type);

constexpr int bytes_of(DType type) {
  if (type == DType::f32) return 4;
  return type == DType::f16 || type == DType::bf16 ? 2 : 1;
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
  bool backward = false;                     ///< Whether the CPU targets get a backward pass.
  std::vector<abi::Arithmetic> arithmetics;  ///< As listed, so empty if the spec has no such key.

  /// Whether the CPU targets that can use an arithmetic get kernels for it.
  bool wants(abi::Arithmetic arithmetic) const;
};

/// Throws SourceError.
Spec parse_spec(const Source& source);

}  // namespace attnc::dsl
