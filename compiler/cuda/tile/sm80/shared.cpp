#include <numeric>

#include "compiler/cuda/tile/sm80/passes.h"

namespace attnc::tile::sm80 {
namespace {

/// `ldmatrix` reads the same chunk of eight rows, and the banks hold eight chunks side by side.
/// Rows that are `period` apart would share banks, so the swizzle moves each to its next phase.
SharedAttr swizzle_for(Value tile) {
  const int phases = std::gcd(columns_of(tile) / 8, 8);
  return SharedAttr::get(tile.getContext(), 8 / phases, phases);
}

void replace(LoadOp load, Builder& at_entry) {
  Builder b(load.getLoc(), load);
  const mlir::RankedTensorType type = load.getType().cloneWithEncoding(swizzle_for(load));
  const Value buffer =
      AllocOp::create(at_entry, type.clone({1, type.getDimSize(0), type.getDimSize(1)}));
  const Value slot = SlotOp::create(b, type, buffer, constant(b, 0));
  CopyOp::create(b, slot).getRows().takeBody(load.getRows());
  load.getResult().replaceAllUsesWith(slot);
  load.erase();
}

}  // namespace

mlir::LogicalResult allocate_shared(LLVM::LLVMFuncOp kernel) {
  llvm::SmallVector<LoadOp> loads;
  kernel.walk([&](LoadOp load) { loads.push_back(load); });
  for (LoadOp load : loads) {
    Builder b(load.getLoc(), load);
    // Other warps may still be reading what the last iteration loaded.
    const bool first = !mlir::isa_and_nonnull<LoadOp>(load->getPrevNode());
    if (first && load->getParentOfType<scf::ForOp>()) BarrierOp::create(b);
    if (mlir::isa<LoadOp>(load->getNextNode())) continue;
    b.setInsertionPointAfter(load);
    CommitOp::create(b);
    WaitOp::create(b, 0);
    BarrierOp::create(b);
  }
  for (const LoadOp load : loads) {
    Builder at_entry = Builder::atBlockBegin(kernel.getLoc(), &kernel.front());
    replace(load, at_entry);
  }
  return mlir::success();
}

}  // namespace attnc::tile::sm80
