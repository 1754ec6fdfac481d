// Reads the public structs, which a caller may have built with an older or a newer header.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <string_view>

#include "runtime/base/error.h"

namespace attnc::runtime {

/// The size that a struct had when it was first released. No caller passes a smaller one.
template <class T>
inline constexpr size_t kFirstSize = 0;

// NOLINTBEGIN(bugprone-macro-parentheses): it names a type.
#define ATTNC_FIRST_ENDED_WITH(T, field) \
  template <>                            \
  inline constexpr size_t kFirstSize<T> = offsetof(T, field) + sizeof(decltype(T::field))
// NOLINTEND(bugprone-macro-parentheses)
ATTNC_FIRST_ENDED_WITH(attnc_options, threads);
ATTNC_FIRST_ENDED_WITH(attnc_attention_args, dropout_seed);
ATTNC_FIRST_ENDED_WITH(attnc_gradient_args, d_sinks);
ATTNC_FIRST_ENDED_WITH(attnc_weights_args, rows);
ATTNC_FIRST_ENDED_WITH(attnc_statistics_args, keys);
ATTNC_FIRST_ENDED_WITH(attnc_merge_args, lse);
ATTNC_FIRST_ENDED_WITH(attnc_layer_config, kept_count);
ATTNC_FIRST_ENDED_WITH(attnc_layer_args, statistics);
ATTNC_FIRST_ENDED_WITH(attnc_unpacked_weights, proj_bias);
ATTNC_FIRST_ENDED_WITH(attnc_quantize_args, scales);
ATTNC_FIRST_ENDED_WITH(attnc_paged_cache_config, window_right);
ATTNC_FIRST_ENDED_WITH(attnc_rotary_scaling, long_factor);
#undef ATTNC_FIRST_ENDED_WITH

/// Copies the fields that both sides know. Fails if the caller set one that is unknown here.
void copy_known_fields(const void* given, void* known, size_t first_size, size_t known_size,
                       std::string_view name);

/// Returns a copy of a caller's struct, with zeros in the fields that the caller's header lacks.
template <class T>
T checked_struct(const T* given, std::string_view name) {
  static_assert(kFirstSize<T> > 0, "list the struct above");
  T known{};
  copy_known_fields(&non_null(given, name), &known, kFirstSize<T>, sizeof(T), name);
  known.struct_size = sizeof(T);
  return known;
}

/// Null options mean all defaults.
inline attnc_options checked_options(const attnc_options* given) {
  return given ? checked_struct(given, "options") : attnc_options{sizeof(attnc_options)};
}

}  // namespace attnc::runtime
