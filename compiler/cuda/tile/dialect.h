// The tile dialect, which dialect.td defines, and the dialects that are used beside it.
#pragma once

#include <mlir/Bytecode/BytecodeOpInterface.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/LLVMIR/LLVMDialect.h>
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/IR/Builders.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/IRMapping.h>

#include "tile/dialect.h.inc"

#define GET_ATTRDEF_CLASSES
#include "tile/layouts.h.inc"

#define GET_OP_CLASSES
#include "tile/ops.h.inc"

namespace attnc::tile {

namespace arith = mlir::arith;
namespace scf = mlir::scf;
namespace LLVM = mlir::LLVM;

using Builder = mlir::ImplicitLocOpBuilder;
using mlir::Value;

// These attributes give a kernel's warps, a loop's pipeline depth, and a lowered kernel's shared
// memory.
inline constexpr llvm::StringLiteral kWarps = "tile.warps";
inline constexpr llvm::StringLiteral kStages = "tile.stages";
inline constexpr llvm::StringLiteral kSharedBytes = "tile.shared_bytes";
// A kernel has these if it asks for the passes of the same names.
inline constexpr llvm::StringLiteral kOverlap = "tile.overlap";
inline constexpr llvm::StringLiteral kTurns = "tile.take_turns";

inline constexpr int kLanes = 32;
inline constexpr int kPanelColumns = 64;

/// Copies and swizzles move chunks of eight 16-bit elements.
inline constexpr int kChunkBytes = 16;

inline mlir::RankedTensorType type_of(Value tile) {
  return mlir::cast<mlir::RankedTensorType>(tile.getType());
}
inline bool is_tile(Value value) { return mlir::isa<mlir::RankedTensorType>(value.getType()); }
inline int rows_of(Value tile) { return static_cast<int>(type_of(tile).getDimSize(0)); }
inline int columns_of(Value tile) { return static_cast<int>(type_of(tile).getDimSize(1)); }

/// Creates an i32 constant.
Value constant(Builder& b, int value);

/// Calls one of LLVM's intrinsics. Pass a null `result` type if it returns nothing.
Value intrinsic(Builder& b, const llvm::Twine& name, mlir::Type result,
                mlir::ValueRange operands = {});

/// Inserts PTX that LLVM neither moves nor drops.
Value assembly(Builder& b, const std::string& text, const std::string& constraints,
               mlir::ValueRange operands = {}, mlir::Type result = {});

void when(Builder& b, Value condition, llvm::function_ref<void()> then,
          llvm::function_ref<void()> otherwise = {});

/// Converts an integer address to a pointer to global memory.
Value pointer_to(Builder& b, Value address);

mlir::DialectRegistry all_dialects();

}  // namespace attnc::tile
