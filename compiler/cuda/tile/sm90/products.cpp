// When products start, and when they are waited for.
#include "compiler/cuda/tile/sm90/passes.h"

namespace attnc::tile::sm90 {

mlir::LogicalResult start_products(LLVM::LLVMFuncOp kernel) {
  kernel.walk([](DotOp dot) {
    if (dot.getAsync()) return;
    Builder b(dot.getLoc(), dot->getNextNode());
    dot.setAsync(true);
    auto wait = AwaitOp::create(b, dot.getType(), dot, 0);
    dot.getResult().replaceAllUsesExcept(wait, wait);
  });
  return mlir::success();
}

// A turn lasts from the first of a run of starts until the first wait.
mlir::LogicalResult take_turns(LLVM::LLVMFuncOp kernel) {
  if (!kernel->removeAttr(kTurns)) return mlir::success();
  kernel.walk([](mlir::Block* block) {
    bool has_turn = false;
    for (mlir::Operation& op : *block) {
      if (has_turn ? !mlir::isa<AwaitOp>(op) : !mlir::isa<DotOp>(op)) continue;
      Builder b(op.getLoc(), &op);
      has_turn = !has_turn;
      if (has_turn) {
        TakeTurnOp::create(b);
      } else {
        PassTurnOp::create(b);
      }
    }
  });
  return mlir::success();
}

}  // namespace attnc::tile::sm90
