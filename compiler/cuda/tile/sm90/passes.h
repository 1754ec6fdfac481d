// Lowers tiles to warp groups with Hopper's instructions: `wgmma`, TMA and `mbarrier`.
#pragma once

#include <array>

#include "compiler/cuda/tile/passes.h"

namespace attnc::tile::sm90 {

inline constexpr int kGroupWarps = 4;

/// TMA and `wgmma` swizzle rows of 128 bytes, so wider tiles are stored as panels of that width.
inline SharedAttr in_panels(Value tile) { return SharedAttr::get(tile.getContext(), 1, 8, true); }

/// Gives the loads that have a box to a producer, which passes their tiles on through rings.
mlir::LogicalResult specialize_warps(LLVM::LLVMFuncOp kernel);

/// Puts the other loads in shared memory.
mlir::LogicalResult allocate_panels(LLVM::LLVMFuncOp kernel);

/// Splits each product into its start and the wait for it.
mlir::LogicalResult start_products(LLVM::LLVMFuncOp kernel);

/// Runs an iteration's last product under the next iteration's scalar work.
mlir::LogicalResult overlap(LLVM::LLVMFuncOp kernel);

/// Makes the groups start their products in turn, so that one's run under another's scalar work.
mlir::LogicalResult take_turns(LLVM::LLVMFuncOp kernel);

/// Replaces each tile by one thread's fragment of it, and each operation by instructions.
mlir::LogicalResult lower_to_warp_groups(LLVM::LLVMFuncOp kernel);

inline constexpr std::array<Step, 7> kSteps = {
    {{"tile-assign-layouts", assign_layouts},
     {"tile-specialize-warps", specialize_warps},
     {"tile-allocate-panels", allocate_panels},
     {"tile-start-products", start_products},
     {"tile-overlap", overlap},
     {"tile-take-turns", take_turns},
     {"tile-lower-to-warp-groups", lower_to_warp_groups}}};

}  // namespace attnc::tile::sm90
