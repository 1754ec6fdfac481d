// One attention call as a grid of blocks, and as the arguments of its kernels.
#pragma once

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cuda/device.h"

namespace attnc::runtime::cuda {

/// How a kernel's blocks share a problem.
struct Grid {
  Grid(const abi::cuda::Kernel& kernel, const Gpu& gpu, const Problem& problem);

  int64_t tile_rows, tiles, blocks, splits;
};

/// How much of each part of the workspace is needed.
struct Needs {
  /// By this very call.
  static Needs exactly(const Problem& problem, const Grid& grid);
  /// By any call within these extents.
  static Needs at_most(const abi::cuda::Kernel& kernel, const Gpu& gpu, const Extents& largest,
                       int64_t value_dim);

  void include(const Needs& other);
  bool any() const { return sequences + owners + partials > 0; }

  int64_t sequences = 0, owners = 0, partials = 0;
};

struct Scratch {
  Scratch(Arena& arena, const Needs& needs);

  Address sequences, owners, partials;  ///< 0 where nothing is needed.
};

/// Tensor-core kernels leave the scale to their exponentials, unless the spec `reads_scores`.
abi::cuda::AttendArgs arguments_of(const Problem& problem, const Grid& grid, const Scratch& scratch,
                                   bool tensor_cores, bool reads_scores);

}  // namespace attnc::runtime::cuda
