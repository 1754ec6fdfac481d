// Rotary position embedding of a layer's queries and keys.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// Only halves are ever rotated. Interleaved pairs become halves when the weights are packed, which
/// reorders the components of queries and keys alike and so leaves their dot products alone.
class Rotary {
 public:
  /// `heads` counts query and key heads together.
  Rotary(const attnc_layer_config& config, int64_t heads, int64_t head_dim);

  bool enabled() const { return !frequencies_.empty(); }

  /// The row of the QKV weight that makes output `x`.
  int64_t source_row(int64_t x) const;

  struct Scratch {
    Scratch(Arena& arena, const Rotary& rotary, const Backend& backend);

    int64_t stride;
    const void **first, **second, **cos_rows, **sin_rows;
    float *cos, *sin, *spare;
  };

  /// Rotates the queries and keys of one token's row of the QKV product.
  void apply(const abi::TargetKernels& kernels, const Scratch& scratch, float* qkv,
             int64_t position) const;

 private:
  int64_t heads_, head_dim_;
  bool interleaved_;
  std::vector<double> frequencies_;
};

}  // namespace attnc::runtime
