// This pass builds a new body beside the old one, one operation at a time. A tile in registers
// becomes a list of scalars, and a tile in shared memory becomes its byte offset.
#include <llvm/ADT/TypeSwitch.h>

#include "compiler/cuda/tile/sm80/passes.h"
#include "compiler/cuda/tile/sm80/thread.h"

namespace attnc::tile::sm80 {
namespace {

constexpr llvm::StringLiteral kSharedSymbol = "shared_memory";
constexpr int kSharedSpace = 3;

using Values = llvm::SmallVector<Value>;

bool is_tile(Value value) { return mlir::isa<mlir::RankedTensorType>(value.getType()); }
int bytes_of(Value tile) { return 2 * static_cast<int>(type_of(tile).getNumElements()); }

/// PTX declares dynamic shared memory as an external array with no size.
Value shared_memory(Builder& b, LLVM::LLVMFuncOp kernel) {
  auto global =
      kernel->getParentOfType<mlir::ModuleOp>().lookupSymbol<LLVM::GlobalOp>(kSharedSymbol);
  if (!global) {
    Builder outside(kernel.getLoc(), kernel);
    global = LLVM::GlobalOp::create(outside, LLVM::LLVMArrayType::get(b.getI8Type(), 0), false,
                                    LLVM::Linkage::External, kSharedSymbol, mlir::Attribute(), 128,
                                    kSharedSpace);
  }
  return LLVM::AddressOfOp::create(b, global).getResult();
}

class Lowering {
 public:
  Lowering(LLVM::LLVMFuncOp kernel, mlir::Block* into, int warps)
      : b_(Builder::atBlockEnd(kernel.getLoc(), into)),
        thread_(b_, warps, shared_memory(b_, kernel)) {}

  /// Lowers `block` at the insertion point, and returns the operands of its terminator.
  Values expand(mlir::Block& block, mlir::ValueRange arguments) {
    bind(block.getArguments(), arguments);
    for (mlir::Operation& op : block.without_terminator()) {
      llvm::TypeSwitch<mlir::Operation*>(&op)
          .Case<MapOp, ReduceOp, DotOp, StoreOp, AllocOp, SlotOp, CopyOp, CommitOp, WaitOp,
                BarrierOp, scf::ForOp, scf::IfOp>([&](auto known) { lower(known); })
          .Default([&](mlir::Operation* scalar) { b_.clone(*scalar, scalars_); });
    }
    return flatten(block.getTerminator()->getOperands());
  }

  int shared_bytes() const { return shared_bytes_; }

 private:
  Fragment& fragment(Value tile) { return fragments_.find(tile)->second; }
  SharedTile shared(Value tile) { return {tile, scalars_.lookup(tile)}; }
  void define(Value tile, const Fragment& value) { fragments_.insert_or_assign(tile, value); }

  Values flatten(mlir::ValueRange old) {
    Values flat;
    for (const Value value : old) {
      is_tile(value) ? llvm::append_range(flat, fragment(value).values())
                     : flat.push_back(scalars_.lookup(value));
    }
    return flat;
  }

  void bind(mlir::ValueRange old, mlir::ValueRange flat) {
    auto next = flat.begin();
    for (const Value value : old) {
      if (is_tile(value)) {
        define(value, Fragment(value));
        for (Value& element : fragment(value).values()) element = *next++;
      } else {
        scalars_.map(value, *next++);
      }
    }
  }

  RowLocator locator(mlir::Region& rows) {
    return [this, &rows](Value row) {
      const Values found = expand(rows.front(), row);
      return std::pair(found[0], found[1]);
    };
  }

  void lower(MapOp op) {
    const auto place = op.getElement().getArguments();
    Thread thread = place[0].use_empty() && place[1].use_empty() ? thread_ : thread_.afresh();
    Fragment result(op);
    for (int r = 0; r < result.rows(); ++r) {
      const Value row = thread.row(result, r);
      for (int c = 0; c < result.columns(); ++c) {
        Values arguments = {row, thread.column(result, c)};
        for (const Value input : op.getInputs()) arguments.push_back(fragment(input).at(r, c));
        result.at(r, c) = expand(op.getElement().front(), arguments).front();
      }
    }
    define(op, result);
  }

  // Each thread reduces its elements as a tree, and then the four lanes of a row shuffle their
  // results.
  void lower(ReduceOp op) {
    const auto join = [&](Value a, Value b) {
      return expand(op.getJoin().front(), {a, b}).front();
    };
    Fragment parts = fragment(op.getInput());
    Fragment result(op);
    for (int r = 0; r < result.rows(); ++r) {
      for (int gap = 1; gap < parts.columns(); gap *= 2) {
        for (int c = 0; c + gap < parts.columns(); c += 2 * gap)
          parts.at(r, c) = join(parts.at(r, c), parts.at(r, c + gap));
      }
      Value total = parts.at(r, 0);
      for (int mask = 1; mask < 4 && parts.columns() > 1; mask *= 2)
        total = join(total, thread_.exchange(total, mask));
      result.at(r, 0) = total;
    }
    define(op, result);
  }

  void lower(DotOp op) {
    Fragment sum = fragment(op.getSum());
    if (fragments_.contains(op.getLeft())) {
      thread_.multiply(sum, fragment(op.getLeft()), shared(op.getRight()), op.getTransposed());
    } else {
      thread_.multiply(sum, shared(op.getLeft()), shared(op.getRight()), op.getTransposed());
    }
    define(op, sum);
  }

  void lower(StoreOp op) { thread_.afresh().store(fragment(op.getValue()), locator(op.getRows())); }
  void lower(CopyOp op) { thread_.copy(shared(op.getSlot()), locator(op.getRows())); }

  void lower(AllocOp op) {
    scalars_.map(op.getResult(), constant(b_, shared_bytes_));
    shared_bytes_ += bytes_of(op);
  }

  void lower(SlotOp op) {
    const Value skipped =
        arith::MulIOp::create(b_, scalars_.lookup(op.getIndex()), constant(b_, bytes_of(op)));
    scalars_.map(op.getResult(),
                 arith::AddIOp::create(b_, scalars_.lookup(op.getBuffer()), skipped).getResult());
  }

  void lower(CommitOp /*op*/) { intrinsic(b_, "nvvm.cp.async.commit.group", {}); }
  void lower(WaitOp op) {
    intrinsic(b_, "nvvm.cp.async.wait.group", {}, constant(b_, static_cast<int>(op.getPending())));
  }
  void lower(BarrierOp /*op*/) {
    intrinsic(b_, "nvvm.barrier.cta.sync.aligned.all", {}, constant(b_, 0));
  }

  void fill(mlir::Block& block, mlir::Block& from) {
    const mlir::OpBuilder::InsertionGuard guard(b_);
    block.clear();
    b_.setInsertionPointToEnd(&block);
    scf::YieldOp::create(b_, expand(from, block.getArguments()));
  }

  void lower(scf::ForOp op) {
    const Values bounds = flatten({op.getLowerBound(), op.getUpperBound(), op.getStep()});
    auto loop = scf::ForOp::create(b_, bounds[0], bounds[1], bounds[2], flatten(op.getInitArgs()));
    fill(*loop.getBody(), *op.getBody());
    bind(op.getResults(), loop.getResults());
  }

  void lower(scf::IfOp op) {
    llvm::SmallVector<mlir::Type> types;
    for (const Value result : op.getResults()) {
      is_tile(result)
          ? types.append(Fragment(result).values().size(), type_of(result).getElementType())
          : types.push_back(result.getType());
    }
    auto branch =
        scf::IfOp::create(b_, types, scalars_.lookup(op.getCondition()), op.elseBlock() != nullptr);
    fill(*branch.thenBlock(), *op.thenBlock());
    if (op.elseBlock()) fill(*branch.elseBlock(), *op.elseBlock());
    bind(op.getResults(), branch.getResults());
  }

  Builder b_;
  Thread thread_;
  mlir::IRMapping scalars_;
  llvm::DenseMap<Value, Fragment> fragments_;
  int shared_bytes_ = 0;
};

mlir::WalkResult check_ready(mlir::Operation* op) {
  const auto lacks_layout = [](Value value) {
    return is_tile(value) && !type_of(value).getEncoding();
  };
  if (mlir::isa<LoadOp>(op) || llvm::any_of(op->getResults(), lacks_layout))
    return op->emitOpError("needs a layout, and shared memory if it loads, before it is lowered");
  return mlir::success();
}

}  // namespace

mlir::LogicalResult lower_to_threads(LLVM::LLVMFuncOp kernel) {
  const auto warps = kernel->getAttrOfType<mlir::IntegerAttr>(kWarps);
  if (!warps) return kernel.emitOpError("needs the attribute ") << kWarps;
  if (kernel.walk(check_ready).wasInterrupted()) return mlir::failure();

  Builder b(kernel.getLoc(), kernel);
  mlir::Block& old = kernel.front();
  mlir::Block* const body =
      b.createBlock(&old, old.getArgumentTypes(),
                    llvm::SmallVector<mlir::Location>(old.getNumArguments(), b.getLoc()));
  Lowering lowering(kernel, body, static_cast<int>(warps.getInt()));
  LLVM::ReturnOp::create(b, lowering.expand(old, body->getArguments()));
  old.dropAllReferences();
  old.erase();
  kernel->setAttr(kSharedBytes, b.getI32IntegerAttr(lowering.shared_bytes()));
  return mlir::success();
}

}  // namespace attnc::tile::sm80
