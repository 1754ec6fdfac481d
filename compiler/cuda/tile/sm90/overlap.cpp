// A loop whose iterations were
//
//   S = await(Q K); P, a = f(S); O = await(a O + P V)
//
// carries P instead, and owes its product to the next iteration:
//
//   start(Q K); start(O + P V); S = await; P', a = f(S); O = await; O = a O
//
// The last one is paid after the loop. The body is written twice, with and without a debt, since
// ptxas serialises products that are in flight where branches join.
#include "compiler/cuda/tile/sm90/passes.h"

#include <utility>

namespace attnc::tile::sm90 {
namespace {

using Values = llvm::SmallVector<Value>;

class Overlapper {
 public:
  /// `guard` is the branch that may skip an iteration's work, if there is one.
  Overlapper(scf::ForOp loop, scf::IfOp guard)
      : loop_(loop),
        guard_(guard),
        work_(guard ? *guard.thenBlock() : *loop.getBody()),
        b_(loop.getLoc(), loop) {}

  mlir::LogicalResult run() {
    if (!match())
      return loop_.emitOpError(
          "cannot overlap: it must have two products, and carry the second's sum");
    Values initial = loop_.getInitArgs();
    initial.push_back(zeros_like(last_.getLeft()));
    initial.push_back(arith::ConstantIntOp::create(b_, 0, 1));
    auto loop = scf::ForOp::create(b_, loop_.getLowerBound(), loop_.getUpperBound(),
                                   loop_.getStep(), initial);
    yield_in(*loop.getBody(), [&] { return iterate(loop); });

    Values results = loop.getResults().drop_back(2);
    const Value unpaid = results[carried_];
    results[carried_] = choose(
                            loop.getResults().back(), unpaid,
                            [&]() -> Values { return {finish(start(loop.getResults()))}; },
                            [&]() -> Values { return {unpaid}; })
                            .front();
    loop_.replaceAllUsesWith(results);
    loop_.erase();
    return mlir::success();
  }

 private:
  bool match() {
    const auto waits = llvm::to_vector(work_.getOps<AwaitOp>());
    if (waits.size() != 2) return false;
    first_wait_ = waits[0];
    last_wait_ = waits[1];
    last_ = last_wait_.getProduct().getDefiningOp<DotOp>();
    acquire_ = last_ ? last_.getRight().getDefiningOp<AcquireOp>() : nullptr;
    if (!acquire_ || !last_wait_->hasOneUse() || *last_wait_->user_begin() != work_.getTerminator())
      return false;
    carried_ = last_wait_->use_begin()->getOperandNumber();
    const auto follows_first = [&](mlir::Operation* user) {
      mlir::Operation* const op = work_.findAncestorOpInBlock(*user);
      return !op || first_wait_->isBeforeInBlock(op);
    };
    return llvm::all_of(loop_.getRegionIterArg(carried_).getUsers(), follows_first) &&
           mlir::isa<MmaAttr>(type_of(last_.getLeft()).getEncoding());
  }

  Value zeros_like(Value tile) {
    auto map = MapOp::create(b_, tile.getType(), mlir::ValueRange(), mlir::IntegerAttr());
    const mlir::OpBuilder::InsertionGuard guard(b_);
    b_.createBlock(&map.getElement(), {}, {b_.getI32Type(), b_.getI32Type()},
                   {b_.getLoc(), b_.getLoc()});
    YieldOp::create(
        b_,
        arith::ConstantOp::create(b_, b_.getZeroAttr(type_of(tile).getElementType())).getResult());
    return map.getResult();
  }

  void yield_in(mlir::Block& block, llvm::function_ref<Values()> body) {
    const mlir::OpBuilder::InsertionGuard guard(b_);
    b_.setInsertionPointToEnd(&block);
    scf::YieldOp::create(b_, body());
  }

  Values choose(Value condition, mlir::ValueRange like, llvm::function_ref<Values()> then,
                llvm::function_ref<Values()> otherwise) {
    auto branch = scf::IfOp::create(b_, like.getTypes(), condition, /*withElseRegion=*/true);
    yield_in(*branch.thenBlock(), then);
    yield_in(*branch.elseBlock(), otherwise);
    return branch.getResults();
  }

  /// A state is what the old loop carried, then a left factor, and whether its product is owed.
  Value start(mlir::ValueRange state) {
    const Value right = b_.clone(*acquire_)->getResult(0);
    return DotOp::create(b_, last_.getType(), state.drop_back().back(), right, state[carried_],
                         last_.getTransposed(), /*async=*/true)
        .getResult();
  }

  Value finish(Value product) {
    const Value sum = AwaitOp::create(b_, product.getType(), product, 0);
    ReleaseOp::create(b_, acquire_.getRing());
    return sum;
  }

  Values iterate(scf::ForOp loop) {
    const Values state(loop.getRegionIterArgs());
    mlir::IRMapping outer;
    outer.map(loop_.getBody()->getArguments(), loop.getBody()->getArguments());
    const auto either = [&] {
      return choose(
          state.back(), state, [&] { return work(outer, state, true); },
          [&] { return work(outer, state, false); });
    };
    if (!guard_) return either();
    for (mlir::Operation& op : llvm::make_range(loop_.getBody()->begin(), guard_->getIterator()))
      b_.clone(op, outer);
    return choose(outer.lookupOrDefault(guard_.getCondition()), state, either,
                  [&] { return Values(state); });
  }

  /// Whether `op` must come after the product that is owed. The next left factor does, because it
  /// then takes the registers of the last.
  bool needs_payment(mlir::Operation& op) {
    return &op == last_.getLeft().getDefiningOp() || &op == last_ ||
           llvm::any_of(loop_.getRegionIterArg(carried_).getUsers(),
                        [&](mlir::Operation* user) { return op.isAncestor(user); });
  }

  Values work(mlir::IRMapping copies, mlir::ValueRange state, bool owes) {
    Value owed;
    for (mlir::Operation& op : work_.without_terminator()) {
      if (owed && needs_payment(op)) {
        // ptxas hoists a wait to the top of its basic block. This returns at once, but starts
        // another.
        b_.clone(*acquire_);
        copies.map(loop_.getRegionIterArg(carried_), finish(std::exchange(owed, nullptr)));
      }
      auto release = mlir::dyn_cast<ReleaseOp>(op);
      if (&op == acquire_ || &op == last_ || &op == last_wait_ ||
          (release && release.getRing() == acquire_.getRing()))
        continue;
      if (owes && &op == first_wait_) {
        owed = start(state);
        mlir::cast<AwaitOp>(b_.clone(op, copies)).setPending(1);
      } else {
        b_.clone(op, copies);
      }
    }
    copies.map(last_wait_.getResult(), copies.lookupOrDefault(last_.getSum()));
    Values next;
    for (const Value each : work_.getTerminator()->getOperands())
      next.push_back(copies.lookupOrDefault(each));
    next.push_back(copies.lookupOrDefault(last_.getLeft()));
    next.push_back(arith::ConstantIntOp::create(b_, 1, 1));
    return next;
  }

  scf::ForOp loop_;
  scf::IfOp guard_;
  mlir::Block& work_;
  Builder b_;
  AwaitOp first_wait_, last_wait_;
  DotOp last_;
  AcquireOp acquire_;
  unsigned carried_ = 0;
};

scf::IfOp guard_of(scf::ForOp loop) {
  auto last = mlir::dyn_cast_or_null<scf::IfOp>(loop.getBody()->getTerminator()->getPrevNode());
  const bool skips = last && last.elseBlock() &&
                     llvm::equal(last.getResults(), loop.getYieldedValues()) &&
                     llvm::hasSingleElement(*last.elseBlock()) &&
                     llvm::equal(last.elseYield().getOperands(), loop.getRegionIterArgs());
  return skips ? last : nullptr;
}

}  // namespace

mlir::LogicalResult overlap(LLVM::LLVMFuncOp kernel) {
  if (!kernel->removeAttr(kOverlap)) return mlir::success();
  const auto each = [](scf::ForOp loop) -> mlir::WalkResult {
    return loop.getNumResults() == 0 ? mlir::success() : Overlapper(loop, guard_of(loop)).run();
  };
  return mlir::failure(kernel.walk(each).wasInterrupted());
}

}  // namespace attnc::tile::sm90
