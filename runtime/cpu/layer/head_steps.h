// What happens to a token's queries and keys before attention: normalisation, and then rotation.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/base/matrix.h"
#include "runtime/call/layer/frequencies.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// RMS normalisation. One without gains does nothing.
class Norm {
 public:
  /// Component x takes `gains[order[x]]`.
  Norm(const Backend& backend, const float* gains, std::string_view name,
       const std::vector<int64_t>& order, float epsilon);

  bool enabled() const { return !gains_.empty(); }
  void apply(RowView<float> heads, int64_t count) const;
  /// Cuts `length` components into pieces as wide as the gains, and normalises each.
  void apply_along(float* row, int64_t length) const {
    if (enabled()) apply({row, width_}, length / width_);
  }

 private:
  const abi::TargetKernels* kernels_;
  std::vector<float> gains_;
  int64_t width_;
  float epsilon_;
};

/// Only halves are ever rotated. Interleaved pairs become halves when the weights are packed, which
/// reorders the components of queries and keys alike and so leaves their dot products alone.
class Rotary {
 public:
  /// At most `dim` components of a head may turn.
  Rotary(const Backend& backend, const attnc_layer_config& config, int64_t dim);

  bool enabled() const { return frequencies_.pairs() > 0; }
  int64_t pairs() const { return frequencies_.pairs(); }
  bool depends_on_length() const { return frequencies_.depend_on_length(); }
  bool is_long(int64_t length) const { return length > frequencies_.original_length(); }

  /// Puts the rows of a weight in that order. Each head has `head_dim` of them, and turns from
  /// `first` on.
  void reorder(std::span<int64_t> rows, int64_t head_dim, int64_t first = 0) const;
  /// The components of some heads in that order.
  std::vector<int64_t> order(int64_t head_dim, int64_t heads = 1) const;

  struct Angles {
    Angles(Arena& arena, const Backend& backend, int64_t head_dim);

    int64_t stride;
    float *cos, *sin, *spare;
  };

  /// Finds the angles of a position in a sequence that reaches `length`.
  void aim(const Angles& angles, int64_t position, int64_t length) const;
  void apply(const Angles& angles, RowView<float> heads, int64_t count) const;

 private:
  const abi::TargetKernels* kernels_;
  Frequencies frequencies_;
  bool interleaved_;
};

}  // namespace attnc::runtime
