// The projections that a layer may have, and where the API keeps each one's weight and bias.
#pragma once

#include <attnc/attnc.h>

#include <array>
#include <cstdint>
#include <string_view>

namespace attnc::runtime {

enum class Role : uint8_t { qkv, q, k, v, gate, q_down, kv_down, kv_up, proj };

struct MatrixField {
  const char* name;
  Role role;
  bool is_bias;
  attnc_matrix attnc_layer_config::* given;
  attnc_tensor attnc_unpacked_weights::* unpacked;
};

// NOLINTBEGIN(bugprone-macro-parentheses): they name members.
#define ATTNC_FIELD(role, name)                                                              \
  MatrixField {                                                                              \
    #name, Role::role, std::string_view(#name).ends_with("bias"), &attnc_layer_config::name, \
        &attnc_unpacked_weights::name                                                        \
  }
#define ATTNC_BIASED(role) ATTNC_FIELD(role, role##_weight), ATTNC_FIELD(role, role##_bias)
// NOLINTEND(bugprone-macro-parentheses)
inline constexpr std::array kMatrixFields = {
    ATTNC_BIASED(qkv),     ATTNC_BIASED(q),
    ATTNC_BIASED(k),       ATTNC_BIASED(v),
    ATTNC_BIASED(gate),    ATTNC_BIASED(q_down),
    ATTNC_BIASED(kv_down), ATTNC_FIELD(kv_up, kv_up_weight),
    ATTNC_BIASED(proj)};
#undef ATTNC_BIASED
#undef ATTNC_FIELD

/// Returns a role's weight, or its bias. Either may be absent.
inline attnc_matrix matrix_of(const attnc_layer_config& config, Role role, bool bias = false) {
  for (const MatrixField& field : kMatrixFields) {
    if (field.role == role && field.is_bias == bias) return config.*field.given;
  }
  return {};
}

}  // namespace attnc::runtime
