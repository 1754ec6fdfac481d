// CUDA schedules: plain structs of named numbers, and their defaults.
#pragma once

#include <optional>

#include "dsl/language/spec.h"

namespace attnc::compiler::cuda {

inline constexpr int kWarp = 32;

/// The rows and the depth of one tensor-core product, and the columns of two.
inline constexpr int kMmaSide = 16;

/// On tensor cores. Each warp has rows of its own, and all share the keys.
struct TileSchedule {
  int rows;    ///< Of a block.
  int keys;    ///< Folded in at a time.
  int warps;   ///< Of a block.
  int stages;  ///< Blocks of keys and values in shared memory: one in use, and the rest arriving.
};

/// On Hopper's warp groups, each of which has 64 rows.
struct GroupSchedule {
  int groups;
  int keys, stages;  ///< As in a TileSchedule.
  int overlap;       ///< Whether a group's second product runs under its next softmax.
  int turns;         ///< Whether the groups start their products in turn.

  TileSchedule tiles() const { return {64 * groups, keys, 4 * groups, stages}; }
};

/// Of the Halide kernel, which works in f32.
struct PlainSchedule {
  int rows, keys, threads;
};

/// Of a layer's product on tensor cores. Each warp has rows of its own.
struct ProductSchedule {
  int rows, columns, depth, warps, stages;
};

/// Many rows are bound by arithmetic. Few are bound by the weights' memory, so they take narrow
/// blocks, each with 28 KB of weights on their way.
inline constexpr ProductSchedule kManyRows = {128, 128, 32, 4, 4}, kFewRows = {16, 32, 64, 1, 8};

/// The kernels of the backward pass, by what they compute.
enum class Pass : uint8_t { rows, queries, keys_and_values, keys, values };

inline bool keeps_rows(Pass pass) { return pass == Pass::rows || pass == Pass::queries; }

/// Whether such a head is made of whole products, and its sums fit the registers.
bool suits_tensor_cores(dsl::HeadShape head);
bool suits_tensor_cores(dsl::DType type);
/// Whether its rows are also whole boxes of TMA.
bool suits_warp_groups(dsl::HeadShape head);

/// What the smallest supported GPUs give a block. Every default fits.
inline constexpr int kLeastSharedBytes = 99 * 1024;

TileSchedule default_prefill(dsl::HeadShape head);
/// For a GPU that has room for only one block of the default, if two blocks of this fit on any.
std::optional<TileSchedule> compact_prefill(dsl::HeadShape head);
TileSchedule default_decode(dsl::HeadShape head);
TileSchedule default_dropout(dsl::HeadShape head);
GroupSchedule default_groups(dsl::HeadShape head);
PlainSchedule default_plain(dsl::HeadShape head);
PlainSchedule default_plain_gradient(dsl::HeadShape head);
/// In a pass that keeps keys, each warp has keys of its own and all share the rows.
TileSchedule default_gradient(dsl::HeadShape head, Pass pass);
/// Whether the gradients of a warp's keys and values fit its registers together.
bool holds_both_gradients(dsl::HeadShape head);

int shared_bytes(const TileSchedule& schedule, dsl::HeadShape head);
/// Two blocks fit a multiprocessor if it can give one block this much shared memory.
int room_for_two(const TileSchedule& schedule, dsl::HeadShape head);

/// The registers that each thread needs for its scores and sums alone.
int accumulators(const TileSchedule& schedule, dsl::HeadShape head);

}  // namespace attnc::compiler::cuda
