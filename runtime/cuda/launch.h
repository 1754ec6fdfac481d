// Turns an attention call into a grid of blocks and the arguments of its kernels.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cuda/device.h"

namespace attnc::runtime::cuda {

/// How a problem is divided among thread blocks. Each takes one tile of rows and one split of keys.
struct Grid {
  Grid(const abi::cuda::Kernel& kernel, const Gpu& gpu, const Problem& problem);

  int64_t tile_rows, tiles, blocks, splits;
};

/// How much of each part of the workspace is needed.
struct Needs {
  /// Returns what this call needs.
  static Needs exactly(const Problem& problem, const Grid& grid);
  /// Returns enough for any call within these extents.
  static Needs at_most(const abi::cuda::Kernel& kernel, const Gpu& gpu, const Extents& largest,
                       int64_t value_dim);

  void include(const Needs& other);
  bool any() const { return sequences + owners + partials > 0; }

  int64_t sequences = 0, owners = 0, partials = 0;
};

struct Scratch {
  Scratch(Arena& arena, const Needs& needs);

  Address sequences, owners, partials;  ///< Each is 0 if the call does not need it.
};

using TensorMaps = std::array<abi::cuda::TensorMap, 2>;

/// Returns those of k and v, if TMA can address them.
std::optional<TensorMaps> tensor_maps_of(const Problem& problem, const abi::cuda::Kernel& kernel);

/// A tensor-core kernel folds the scale into its exponentials, unless the spec reads the scores.
abi::cuda::AttendArgs arguments_of(const Problem& problem, const Grid& grid, const Scratch& scratch,
                                   bool tensor_cores, const attnc_library& library);

}  // namespace attnc::runtime::cuda
