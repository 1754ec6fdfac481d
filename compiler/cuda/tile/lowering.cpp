#include "compiler/cuda/tile/lowering.h"

#include <llvm/ADT/TypeSwitch.h>

#include <utility>

namespace attnc::tile {
namespace {

constexpr llvm::StringLiteral kSharedSymbol = "shared_memory";
constexpr int kSharedSpace = 3;

/// PTX declares dynamic shared memory as an external array with no size.
Value shared_memory(Builder& b, LLVM::LLVMFuncOp kernel, int alignment) {
  auto global =
      kernel->getParentOfType<mlir::ModuleOp>().lookupSymbol<LLVM::GlobalOp>(kSharedSymbol);
  if (!global) {
    Builder outside(kernel.getLoc(), kernel);
    global = LLVM::GlobalOp::create(outside, LLVM::LLVMArrayType::get(b.getI8Type(), 0), false,
                                    LLVM::Linkage::External, kSharedSymbol, mlir::Attribute(),
                                    alignment, kSharedSpace);
  }
  return LLVM::AddressOfOp::create(b, global).getResult();
}

/// Returns a builder in a new block before the kernel's body.
Builder new_body(LLVM::LLVMFuncOp kernel) {
  Builder b(kernel.getLoc(), kernel);
  mlir::Block& old = kernel.front();
  b.createBlock(&old, old.getArgumentTypes(),
                llvm::SmallVector<mlir::Location>(old.getNumArguments(), b.getLoc()));
  return b;
}

/// 16-bit elements cross a branch in pairs, or each would take a whole register.
bool is_paired(Value tile) {
  return type_of(tile).getElementTypeBitWidth() == 16 && columns_of(tile) > 1;
}

}  // namespace

mlir::LogicalResult check_ready(LLVM::LLVMFuncOp kernel) {
  if (!kernel->getAttrOfType<mlir::IntegerAttr>(kWarps))
    return kernel.emitOpError("needs the attribute ") << kWarps;
  const auto lacks_layout = [](Value value) {
    return is_tile(value) && !type_of(value).getEncoding();
  };
  const auto check = [&](mlir::Operation* op) -> mlir::WalkResult {
    if (mlir::isa<LoadOp>(op) || llvm::any_of(op->getResults(), lacks_layout))
      return op->emitOpError("needs a layout, and shared memory if it loads, before it is lowered");
    return mlir::success();
  };
  return mlir::failure(kernel.walk(check).wasInterrupted());
}

Lowering::Lowering(LLVM::LLVMFuncOp kernel, int alignment)
    : kernel_(kernel),
      warps_(static_cast<int>(kernel->getAttrOfType<mlir::IntegerAttr>(kWarps).getInt())),
      b_(new_body(kernel)),
      shared_memory_(shared_memory(b_, kernel, alignment)),
      thread_(b_, warps_, shared_memory_) {}

void Lowering::run() {
  mlir::Block& old = kernel_.back();
  const Values results = expand(old, kernel_.front().getArguments());
  LLVM::ReturnOp::create(b_, results);
  old.dropAllReferences();
  old.erase();
  kernel_->setAttr(kSharedBytes, b_.getI32IntegerAttr(shared_bytes_));
}

Values Lowering::expand(mlir::Block& block, mlir::ValueRange arguments) {
  bind(block.getArguments(), arguments);
  for (mlir::Operation& op : block.without_terminator()) {
    llvm::TypeSwitch<mlir::Operation*>(&op)
        .Case<MapOp, ReduceOp, StoreOp, AllocOp, SlotOp, CopyOp, CommitOp, WaitOp, scf::ForOp,
              scf::IfOp>([&](auto known) { lower(known); })
        .Default([&](mlir::Operation* other) {
          if (!mlir::isa<TileDialect>(other->getDialect())) {
            b_.clone(*other, scalars_);
          } else if (!lower_own(other)) {
            llvm::reportFatalInternalError("no lowering of " + other->getName().getStringRef());
          }
        });
  }
  return flatten(block.getTerminator()->getOperands());
}

Values Lowering::flatten(mlir::ValueRange old) {
  Values flat;
  for (const Value value : old) {
    if (!is_tile(value)) {
      flat.push_back(scalars_.lookup(value));
    } else if (const auto elements = fragment(value).values(); is_paired(value)) {
      for (size_t n = 0; n < elements.size(); n += 2)
        flat.push_back(thread_.pair(elements[n], elements[n + 1]));
    } else {
      llvm::append_range(flat, elements);
    }
  }
  return flat;
}

void Lowering::bind(mlir::ValueRange old, mlir::ValueRange flat) {
  auto next = flat.begin();
  for (const Value value : old) {
    if (!is_tile(value)) {
      scalars_.map(value, *next++);
      continue;
    }
    define(value, Fragment(value));
    for (auto [n, element] : llvm::enumerate(fragment(value).values())) {
      element = is_paired(value) ? LLVM::ExtractElementOp::create(
                                       b_, *next, constant(b_, static_cast<int>(n % 2)))
                                 : *next;
      if (!is_paired(value) || n % 2 == 1) ++next;
    }
  }
}

RowLocator Lowering::locator(mlir::Region& rows) {
  return [this, &rows](Value row) {
    const Values found = expand(rows.front(), row);
    return std::pair(found[0], found[1]);
  };
}

void Lowering::lower(MapOp op) {
  const auto place = op.getElement().getArguments();
  Thread thread = place[0].use_empty() && place[1].use_empty() ? thread_ : thread_.afresh();
  Fragment result(op);
  // Columns are outermost, so that what the rows share of a column is soon dead.
  for (int c = 0; c < result.columns(); ++c) {
    for (int r = 0; r < result.rows(); ++r) {
      if (const auto panel = op.getPanel();
          panel && std::cmp_not_equal(c * 4 / kPanelColumns, *panel)) {
        result.at(r, c) = fragment(op.getInputs().front()).at(r, c);
        continue;
      }
      Values arguments = {thread.row(result, r), thread.column(result, c)};
      for (const Value input : op.getInputs()) arguments.push_back(fragment(input).at(r, c));
      result.at(r, c) = expand(op.getElement().front(), arguments).front();
    }
  }
  define(op, result);
}

// Each thread reduces its elements as a tree, and then the four lanes of a row shuffle their
// results.
void Lowering::lower(ReduceOp op) {
  const auto join = [&](Value a, Value b) { return expand(op.getJoin().front(), {a, b}).front(); };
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

void Lowering::lower(StoreOp op) {
  thread_.afresh().store(fragment(op.getValue()), locator(op.getRows()));
}
void Lowering::lower(CopyOp op) { thread_.copy(shared(op.getSlot()), locator(op.getRows())); }

void Lowering::lower(AllocOp op) {
  scalars_.map(op.getResult(), constant(b_, allocate(bytes_of(op))));
}

void Lowering::lower(SlotOp op) {
  const Value skipped =
      arith::MulIOp::create(b_, scalars_.lookup(op.getIndex()), constant(b_, bytes_of(op)));
  scalars_.map(op.getResult(),
               arith::AddIOp::create(b_, scalars_.lookup(op.getBuffer()), skipped).getResult());
}

void Lowering::lower(CommitOp /*op*/) { intrinsic(b_, "nvvm.cp.async.commit.group", {}); }
void Lowering::lower(WaitOp op) {
  intrinsic(b_, "nvvm.cp.async.wait.group", {}, constant(b_, static_cast<int>(op.getPending())));
}

void Lowering::fill(mlir::Block& block, mlir::Block& from) {
  const mlir::OpBuilder::InsertionGuard guard(b_);
  block.clear();
  b_.setInsertionPointToEnd(&block);
  scf::YieldOp::create(b_, expand(from, block.getArguments()));
}

void Lowering::lower(scf::ForOp op) {
  const Values bounds = flatten({op.getLowerBound(), op.getUpperBound(), op.getStep()});
  auto loop = scf::ForOp::create(b_, bounds[0], bounds[1], bounds[2], flatten(op.getInitArgs()));
  fill(*loop.getBody(), *op.getBody());
  bind(op.getResults(), loop.getResults());
}

void Lowering::lower(scf::IfOp op) {
  llvm::SmallVector<mlir::Type> types;
  for (const Value result : op.getResults()) {
    if (!is_tile(result)) {
      types.push_back(result.getType());
    } else if (const size_t count = Fragment(result).values().size(); is_paired(result)) {
      types.append(count / 2, mlir::VectorType::get(2, type_of(result).getElementType()));
    } else {
      types.append(count, type_of(result).getElementType());
    }
  }
  auto branch =
      scf::IfOp::create(b_, types, scalars_.lookup(op.getCondition()), op.elseBlock() != nullptr);
  fill(*branch.thenBlock(), *op.thenBlock());
  if (op.elseBlock()) fill(*branch.elseBlock(), *op.elseBlock());
  bind(op.getResults(), branch.getResults());
}

}  // namespace attnc::tile
