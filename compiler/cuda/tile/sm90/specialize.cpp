// The producer is a copy of the kernel with only its scalars, its boxes, and the loops and branches
// around those. It therefore fills each ring exactly as often as the consumers acquire from it.
#include "compiler/cuda/tile/sm90/passes.h"

namespace attnc::tile::sm90 {
namespace {

class Specializer {
 public:
  Specializer(llvm::ArrayRef<LoadOp> loads, mlir::Block& body)
      : loads_(loads), body_(body), b_(Builder::atBlockBegin(body.front().getLoc(), &body)) {}

  void run() {
    for (LoadOp load : loads_) {
      // A tile that a branch skips is then never fetched.
      load->moveBefore(*load->user_begin());
      const auto stages =
          load->getParentOfType<scf::ForOp>()->getAttrOfType<mlir::IntegerAttr>(kStages);
      const auto type = mlir::RankedTensorType::get(
          {stages ? stages.getInt() : 1, rows_of(load), columns_of(load)},
          load.getType().getElementType(), in_panels(load));
      rings_[load] = RingOp::create(b_, type);
    }
    auto roles = SpecializeOp::create(b_);
    mlir::Block& consumers = *b_.createBlock(&roles.getConsumers());
    consumers.getOperations().splice(consumers.end(), body_.getOperations(), ++roles->getIterator(),
                                     body_.getTerminator()->getIterator());
    YieldOp::create(b_, mlir::ValueRange());
    b_.createBlock(&roles.getProducer());
    produce(consumers);
    YieldOp::create(b_, mlir::ValueRange());
    for (const LoadOp load : loads_) consume(load);
    consumers.walk([](scf::ForOp loop) { loop->removeAttr(kStages); });
  }

 private:
  static bool is_scalar(mlir::Operation& op) {
    const auto check = [](mlir::Operation* each) {
      return mlir::WalkResult(mlir::failure(mlir::isa<TileDialect>(each->getDialect()) ||
                                            llvm::any_of(each->getResults(), is_tile)));
    };
    return !op.walk(check).wasInterrupted();
  }

  void produce(mlir::Block& from) {
    for (mlir::Operation& op : from.without_terminator()) {
      if (is_scalar(op)) {
        b_.clone(op, copies_);
      } else if (llvm::any_of(loads_, [&](LoadOp load) { return op.isAncestor(load); })) {
        produce_around(op);
      }
    }
  }

  void produce_around(mlir::Operation& op) {
    const mlir::OpBuilder::InsertionGuard guard(b_);
    llvm::SmallVector<Value> operands;
    for (const Value each : op.getOperands()) operands.push_back(copies_.lookupOrDefault(each));
    if (auto loop = mlir::dyn_cast<scf::ForOp>(op)) {
      auto copy = scf::ForOp::create(b_, operands[0], operands[1], operands[2]);
      copies_.map(loop.getInductionVar(), copy.getInductionVar());
      b_.setInsertionPointToStart(copy.getBody());
      produce(*loop.getBody());
    } else if (auto branch = mlir::dyn_cast<scf::IfOp>(op)) {
      when(
          b_, operands[0], [&] { produce(*branch.thenBlock()); },
          [&] {
            if (branch.elseBlock()) produce(*branch.elseBlock());
          });
    } else {
      op.getRegion(0).cloneInto(&FillOp::create(b_, rings_[&op], operands).getRows(), copies_);
    }
  }

  void consume(LoadOp load) {
    const Value ring = rings_[load];
    b_.setInsertionPointAfter(*load->user_begin());
    ReleaseOp::create(b_, ring);
    b_.setInsertionPoint(load);
    load.getResult().replaceAllUsesWith(
        AcquireOp::create(b_, load.getType().cloneWithEncoding(in_panels(load)), ring));
    load.erase();
  }

  llvm::ArrayRef<LoadOp> loads_;
  mlir::Block& body_;
  Builder b_;
  llvm::DenseMap<mlir::Operation*, Value> rings_;
  mlir::IRMapping copies_;
};

}  // namespace

mlir::LogicalResult specialize_warps(LLVM::LLVMFuncOp kernel) {
  llvm::SmallVector<LoadOp> loads;
  kernel.walk([&](LoadOp load) {
    if (!load.getBox().empty()) loads.push_back(load);
  });
  if (loads.empty()) return kernel.emitOpError("has no box for a producer to load");
  auto loop = loads.front()->getParentOfType<scf::ForOp>();
  for (LoadOp load : loads) {
    if (!loop || load->getParentOfType<scf::ForOp>() != loop || !load->hasOneUse())
      return load.emitOpError("needs one use, and the same loop as every other box");
  }
  Specializer(loads, *loop->getBlock()).run();
  return mlir::success();
}

mlir::LogicalResult allocate_panels(LLVM::LLVMFuncOp kernel) {
  allocate_shared(kernel, in_panels);
  return mlir::success();
}

}  // namespace attnc::tile::sm90
