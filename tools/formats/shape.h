// A problem size as the command line gives it: b=1,h=12,q=1024,k=1024,d=64,dtype=f32,causal
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dsl/language/spec.h"

namespace attnc::tools {

struct Shape {
  int64_t batch = 1, heads = 1, kv_heads = 0;
  int64_t q_length = 0, kv_length = 0;
  int64_t dim = 0, value_dim = 0;
  int64_t page_size = 0;  ///< 0 means a contiguous cache.
  int64_t chosen = 0;     ///< How many keys each query has indices of. 0 means all, with none.
  int64_t d_model = 0;    ///< 0 means attention alone, and any other value the whole layer.
  dsl::DType dtype = dsl::DType::f32;
  dsl::DType cache_dtype = dsl::DType::f32;
  std::optional<abi::Arithmetic> arithmetic;
  bool causal = false;
  bool latent = false;    ///< The values are a view of the keys.
  bool backward = false;  ///< The backward pass, instead of the forward.

  /// The least exact arithmetic that may run. A layer's input is f32, so its default is too.
  abi::Arithmetic permitted() const;

  /// How many query rows read the same keys, which decides between decode and prefill.
  int64_t rows_together() const;

  /// Spells out every default, so that equal shapes read the same.
  std::string text() const;
};

inline constexpr std::string_view kShapeHelp =
    "A shape is b=1,h=12,kvh=12,q=1024,k=1024,d=64,dtype=f32,causal. Only d and one of q and k\n"
    "are required. Also: dv=N (value dimension), cache=TYPE, page=N (a paged cache), latent\n"
    "(values are a view of the keys), chosen=N (each query picks N keys), backward (that pass\n"
    "alone), arithmetic=f32, bf16, i16 or i8, and model=N (the whole layer, with that d_model;\n"
    "dtype is then its weights').";

/// Returns a spec of plain attention, specialised for the dimensions and types of these shapes.
dsl::Spec spec_for(const std::vector<Shape>& shapes);

/// Throws std::invalid_argument.
Shape parse_shape(std::string_view text);

}  // namespace attnc::tools
