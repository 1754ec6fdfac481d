// Turns an attention call into a grid of blocks and the arguments of its kernels.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cuda/device.h"

namespace attnc::runtime::cuda {

bool has_work(const Problem& problem);
/// Whether the problem has a list that `resolve` must check.
bool has_lists(const Problem& problem);
/// Whether kernels on tensor cores can copy the tensor's rows.
bool is_aligned(const attnc_tensor& tensor);
/// Whether they can take the problem's inputs and its dropout.
bool suits_tensor_cores(const Problem& problem);

/// Whether some query may not see one of its sequence's keys. Only then is a repair launched.
bool may_hide_keys(const Problem& problem, const Device& device);

abi::cuda::View view_of(const attnc_tensor& tensor);
std::span<const std::byte> params_of(const Problem& problem, const attnc_library& library);

/// Returns the rows of a sequence for one key head. Of a ragged batch the host knows only the mean.
int64_t mean_rows(const Problem& problem);

/// What each block of a kernel takes.
enum class Takes : uint8_t { rows, keys };

/// How a problem is divided among thread blocks.
struct Grid {
  Grid(const abi::cuda::Kernel& kernel, const Problem& problem, Takes takes = Takes::rows);

  /// Returns a grid that splits the keys, if the GPU would otherwise be left partly idle.
  static Grid filling(const Function& attend, const Problem& problem);

  /// A repair seldom has work, so it does not scan the mask.
  Grid for_repair() const {
    Grid grid = *this;
    grid.mask_heads = grid.mask_columns = 0;
    grid.repairs = true;
    return grid;
  }

  bool repairs = false;
  int64_t tile_rows, tile_keys;
  int64_t tiles, key_tiles = 0, parts = 0;  ///< Of the whole batch, for one key head.
  int64_t blocks;                           ///< One for each tile of each key head.
  /// Of every tile. If this is 1 and there are parts, `resolve` shares them out by the lengths.
  int64_t splits = 1;
  int64_t mask_heads = 0, mask_columns = 0;  ///< Of the mask's tiles. 0 if it is not scanned.
};

/// How much of each part of the workspace is needed.
struct Needs {
  /// Returns what this call needs.
  static Needs exactly(const Problem& problem, const Grid& grid);
  /// Returns enough for any call within these extents whose keys are not split.
  static Needs at_most(const abi::cuda::Kernel& kernel, const Extents& largest,
                       Takes takes = Takes::rows);
  /// Returns what Grid::filling may add to that.
  static Needs for_splits(const Function& attend, const Extents& largest, int64_t value_dim);

  void include(const Needs& other);
  bool any() const { return sequences + owners + key_owners + partials + mask_tiles > 0; }

  int64_t sequences = 0, owners = 0, key_owners = 0, part_tiles = 0, partials = 0, mask_tiles = 0;
};

struct Scratch {
  Scratch(Arena& arena, const Needs& needs);

  /// Each is 0 if the call does not need it.
  Address sequences, owners, key_owners, part_tiles, partials, mask_tiles;
};

using TensorMaps = std::array<abi::cuda::TensorMap, 2>;

/// Returns those of k and v, if TMA can address them.
std::optional<TensorMaps> tensor_maps_of(const Problem& problem, const abi::cuda::Kernel& kernel);

/// A tensor-core kernel folds the scale into its exponentials, unless the spec reads the scores.
abi::cuda::AttendArgs arguments_of(const Problem& problem, const Grid& grid, const Scratch& scratch,
                                   bool tensor_cores, const attnc_library& library);

/// The kernels that fill the scratch before a kernel of attention reads it.
class Prologue {
 public:
  explicit Prologue(const Device& device);

  void launch(abi::cuda::AttendArgs args, const Grid& grid, Handle stream) const;

 private:
  Function resolve_, scan_mask_;
};

}  // namespace attnc::runtime::cuda
