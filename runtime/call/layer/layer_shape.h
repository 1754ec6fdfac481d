// A layer's checked sizes and options, which the CPU and CUDA share.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "runtime/base/matrix.h"
#include "runtime/call/distance_bias.h"
#include "runtime/call/layer/head_map.h"
#include "runtime/call/layer/roles.h"
#include "runtime/call/problem.h"

namespace attnc::runtime {

/// Checks the batch and the length, and returns the number of rows in x.
int64_t token_count(const attnc_layer_args& args);

/// Checks the type of x and y, and returns it.
attnc_dtype activation_type(const attnc_layer_args& args);

/// Checks a normalisation whose gains may be null, and returns its epsilon.
float checked_norm(const float* gains, std::string_view name, int64_t width, float epsilon);

/// Views rows that each hold one token's heads as [batch, heads, length, dim], so that nothing is
/// transposed. `heads` count from the start of a row.
attnc_tensor heads_in(RowView<float> rows, int64_t batch, int64_t length, Range heads, int64_t dim);

/// Some rows and columns of a role's weight.
struct Slice {
  Role role;
  std::vector<int64_t> rows, columns;
};

/// A layer's sizes, checked against its weights.
class LayerShape {
 public:
  enum class Kind : uint8_t { self, borrowing, cross, latent };

  explicit LayerShape(const attnc_layer_config& config);

  bool has(Role role) const { return weights_.contains(role); }
  /// The type and the extents that a field has. A bias reads as f32. The layer must have the role.
  attnc_matrix layout_of(const MatrixField& field) const;
  /// The part of a role's weight that belongs to some of the stored heads.
  Slice slice(Role role, const HeadSet& some) const;
  bool is_all_bf16() const;

  int64_t source_width() const { return kind == Kind::cross ? context_dim : d_model; }
  int64_t q_width() const { return heads * head_dim; }
  int64_t qkv_width() const { return (heads + (2 * kv_heads)) * head_dim; }

  /// Checks the arguments that only some layers take.
  void check(const attnc_layer_args& args) const;

  /// Returns a call of attention for some live heads, with all but its tensors.
  attnc_attention_args attention_options(const attnc_layer_args& args, Range some) const;
  /// Each is empty, or has one for each live head.
  const std::vector<float>& alibi_slopes() const { return alibi_slopes_; }
  const std::vector<float>& sinks() const { return sinks_; }
  /// Checks such a call, whose heads keep their names.
  Problem problem(const attnc_attention_args& call, Range some) const {
    Problem problem(call, Problem::Wants::output, {&map.live.heads[some.begin], named_heads});
    if (distance_bias_) problem.distance_bias = &*distance_bias_;
    return problem;
  }

  Kind kind;
  HeadMap map;
  int64_t d_model = 0, head_dim, value_dim = 0;
  int64_t context_dim = 0;                   ///< The width that keys and values are made from.
  int64_t q_rank = 0, rank = 0, shared = 0;  ///< Of latent attention.
  int64_t named_heads;                       ///< The number of heads before pruning.
  int64_t heads, kv_heads;                   ///< The numbers of heads that are computed.
  int64_t window;                            ///< How far back a query sees, or -1 for no bound.

 private:
  struct Weight {
    WeightAxis rows, columns;
    attnc_dtype type = ATTNC_NONE;
  };

  void find_sizes(const attnc_layer_config& config);
  void find_latent_sizes(const attnc_layer_config& config);
  void expect_weights(const attnc_layer_config& config);
  void check_weights(const attnc_layer_config& config);
  void check_norms(const attnc_layer_config& config) const;
  void take_options(const attnc_layer_config& config);

  std::map<Role, Weight> weights_;
  attnc_attention_args options_{};
  bool rotates_ = false;
  std::vector<float> alibi_slopes_, sinks_;
  std::optional<DistanceBias> distance_bias_;
};

}  // namespace attnc::runtime
