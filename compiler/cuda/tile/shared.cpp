#include "compiler/cuda/tile/passes.h"

namespace attnc::tile {
namespace {

void replace(LoadOp load, SharedAttr layout, Builder& at_entry) {
  Builder b(load.getLoc(), load);
  const mlir::RankedTensorType type = load.getType().cloneWithEncoding(layout);
  const Value buffer =
      AllocOp::create(at_entry, type.clone({1, type.getDimSize(0), type.getDimSize(1)}));
  const Value slot = SlotOp::create(b, type, buffer, constant(b, 0));
  CopyOp::create(b, slot).getRows().takeBody(load.getRows());
  load.getResult().replaceAllUsesWith(slot);
  load.erase();
}

}  // namespace

void allocate_shared(LLVM::LLVMFuncOp kernel, llvm::function_ref<SharedAttr(Value)> layout_for) {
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
  for (LoadOp load : loads) {
    Builder at_entry = Builder::atBlockBegin(kernel.getLoc(), &kernel.front());
    replace(load, layout_for(load), at_entry);
  }
}

}  // namespace attnc::tile
