// With n stages, a loop that began with
//
//   barrier; copy(i); commit; wait 0; barrier
//
// is preceded by the copies and commits of its first n - 1 iterations, and begins with
//
//   wait n - 2; barrier; copy(i + n - 1); commit
//
// One barrier is enough. It shows that every thread's part of tile i has arrived, and that every
// thread has finished with tile i - 1, whose slot the new copy overwrites.
#include "compiler/cuda/tile/passes.h"

namespace attnc::tile {
namespace {

class Pipeliner {
 public:
  Pipeliner(scf::ForOp loop, int stages) : loop_(loop), stages_(stages), b_(loop.getLoc(), loop) {
    llvm::append_range(copies_, loop.getOps<CopyOp>());
  }

  mlir::LogicalResult run() {
    if (copies_.empty()) return mlir::success();
    if (!llvm::hasSingleElement(loop_.getOps<WaitOp>()) ||
        !llvm::all_of(copies_, [&](CopyOp copy) { return can_start_early(copy); })) {
      return loop_.emitOpError(
          "cannot be pipelined: its loads must be one run, and depend on "
          "nothing in the loop but its index");
    }
    for (CopyOp copy : copies_) {
      Value buffer = slot_of(copy).getBuffer();
      buffer.setType(
          type_of(buffer).clone({stages_, rows_of(copy.getSlot()), columns_of(copy.getSlot())}));
    }
    for (int turn = 0; turn < stages_ - 1; ++turn) start(constant(b_, turn));

    for (mlir::Operation& op : llvm::make_early_inc_range(*loop_.getBody())) {
      if (mlir::isa<BarrierOp, CommitOp, WaitOp>(op)) op.erase();
    }
    b_.setInsertionPointToStart(loop_.getBody());
    const Value done = arith::SubIOp::create(b_, loop_.getInductionVar(), loop_.getLowerBound());
    const Value turn = arith::DivUIOp::create(b_, done, loop_.getStep());
    WaitOp::create(b_, stages_ - 2);
    BarrierOp::create(b_);
    start(arith::AddIOp::create(b_, turn, constant(b_, stages_ - 1)));
    const Value current = slot_at(turn);
    for (CopyOp copy : copies_) {
      slot_of(copy).getIndexMutable().assign(current);
      copy.erase();
    }
    return mlir::success();
  }

 private:
  static SlotOp slot_of(CopyOp copy) { return copy.getSlot().getDefiningOp<SlotOp>(); }

  bool can_start_early(CopyOp copy) {
    const auto is_known = [&](Value value) {
      return value == loop_.getInductionVar() || loop_.isDefinedOutsideOfLoop(value) ||
             copy.getRows().isAncestor(value.getParentRegion());
    };
    const auto check = [&](mlir::Operation* op) {
      return mlir::WalkResult(mlir::success(llvm::all_of(op->getOperands(), is_known)));
    };
    return slot_of(copy) && !copy.getRows().walk(check).wasInterrupted();
  }

  Value slot_at(Value turn) { return arith::RemUIOp::create(b_, turn, constant(b_, stages_)); }

  /// Starts an iteration's copies. Past the loop's end it commits an empty group, so that every
  /// wait can count the same number of groups.
  void start(Value turn) {
    const Value index = arith::AddIOp::create(b_, loop_.getLowerBound(),
                                              arith::MulIOp::create(b_, turn, loop_.getStep()));
    const Value inside =
        arith::CmpIOp::create(b_, arith::CmpIPredicate::slt, index, loop_.getUpperBound());
    auto branch = scf::IfOp::create(b_, inside, /*withElseRegion=*/false);
    b_.setInsertionPointToStart(branch.thenBlock());
    for (CopyOp copy : copies_) {
      SlotOp slot = slot_of(copy);
      mlir::IRMapping mapping;
      mapping.map(loop_.getInductionVar(), index);
      mapping.map(slot.getIndex(), slot_at(turn));
      b_.clone(*slot, mapping);
      b_.clone(*copy, mapping);
    }
    b_.setInsertionPointAfter(branch);
    CommitOp::create(b_);
  }

  scf::ForOp loop_;
  int stages_;
  Builder b_;
  llvm::SmallVector<CopyOp> copies_;
};

}  // namespace

mlir::LogicalResult pipeline(LLVM::LLVMFuncOp kernel) {
  const auto each = [](scf::ForOp loop) -> mlir::WalkResult {
    const auto stages = mlir::dyn_cast_or_null<mlir::IntegerAttr>(loop->removeAttr(kStages));
    if (!stages || stages.getInt() < 2) return mlir::success();
    return Pipeliner(loop, static_cast<int>(stages.getInt())).run();
  };
  return mlir::failure(kernel.walk(each).wasInterrupted());
}

}  // namespace attnc::tile
