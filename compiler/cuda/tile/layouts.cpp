#include "compiler/cuda/tile/passes.h"

namespace attnc::tile {
namespace {

void set_layout(Value tile, mlir::Attribute layout) {
  tile.setType(type_of(tile).cloneWithEncoding(layout));
}

/// Only a product can read shared memory, and its right operand must be there.
mlir::LogicalResult check_operands(mlir::Operation* op) {
  auto dot = mlir::dyn_cast<DotOp>(op);
  for (const Value operand : op->getOperands()) {
    if (!dot && operand.getDefiningOp<LoadOp>())
      return op->emitOpError("uses a loaded tile, which only a product can");
  }
  if (dot && !dot.getRight().getDefiningOp<LoadOp>())
    return op->emitOpError("needs a right factor that is loaded");
  return mlir::success();
}

}  // namespace

mlir::LogicalResult assign_layouts(LLVM::LLVMFuncOp kernel) {
  const auto attribute = kernel->getAttrOfType<mlir::IntegerAttr>(kWarps);
  if (!attribute) return kernel.emitOpError("needs the attribute ") << kWarps;
  const int warps = static_cast<int>(attribute.getInt());

  // Each warp owns whole rows. A row's reduction then needs no barrier, and one product's
  // accumulators are already laid out as the next product's left operand.
  const auto assign = [&](mlir::Operation* op) -> mlir::WalkResult {
    llvm::SmallVector<Value> tiles(op->getResults());
    if (auto loop = mlir::dyn_cast<scf::ForOp>(op))
      llvm::append_range(tiles, loop.getRegionIterArgs());
    for (const Value tile : tiles) {
      if (!mlir::isa<mlir::RankedTensorType>(tile.getType())) continue;
      if (mlir::isa<LoadOp>(op)) {
        set_layout(tile, SharedAttr::get(op->getContext(), 1, 1, false));
      } else if (rows_of(tile) % (16 * warps) == 0 &&
                 (columns_of(tile) == 1 || columns_of(tile) % 8 == 0)) {
        set_layout(tile, MmaAttr::get(op->getContext(), warps));
      } else {
        return op->emitOpError("has a tile that does not divide among ") << warps << " warps";
      }
    }
    return check_operands(op);
  };
  return mlir::failure(kernel.walk(assign).wasInterrupted());
}

}  // namespace attnc::tile
