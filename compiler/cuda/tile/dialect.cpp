#include "compiler/cuda/tile/dialect.h"

#include <llvm/ADT/TypeSwitch.h>
#include <mlir/IR/DialectImplementation.h>

#include "tile/dialect.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "tile/layouts.cpp.inc"

#define GET_OP_CLASSES
#include "tile/ops.cpp.inc"

namespace attnc::tile {
namespace {

using mlir::LogicalResult;

LogicalResult has_signature(mlir::Operation* op, mlir::TypeRange takes, mlir::TypeRange yields) {
  mlir::Block& body = op->getRegion(0).front();
  auto yield = body.empty() ? YieldOp() : mlir::dyn_cast<YieldOp>(body.back());
  if (yield && llvm::equal(body.getArgumentTypes(), takes) &&
      llvm::equal(yield.getOperandTypes(), yields)) {
    return mlir::success();
  }
  return op->emitOpError("needs a region of type ")
         << mlir::FunctionType::get(op->getContext(), takes, yields);
}

LogicalResult locates_rows(mlir::Operation* op) {
  mlir::Builder b(op->getContext());
  return has_signature(op, {b.getI32Type()}, {b.getI64Type(), b.getI1Type()});
}

LogicalResult is_box(mlir::Operation* op, mlir::ValueRange box) {
  const auto is_coordinate = [](Value value) { return value.getType().isInteger(32); };
  if (box.size() > 2 && mlir::isa<LLVM::LLVMPointerType>(box[0].getType()) &&
      box[1].getType().isInteger(1) && llvm::all_of(box.drop_front(2), is_coordinate)) {
    return locates_rows(op);
  }
  return op->emitOpError("needs a box of a pointer, an i1 and some i32");
}

}  // namespace

void TileDialect::initialize() {
  addAttributes<MmaAttr, SharedAttr>();
  addOperations<
#define GET_OP_LIST
#include "tile/ops.cpp.inc"  // NOLINT(readability-duplicate-include)
      >();
}

LogicalResult LoadOp::verifyRegions() {
  return getBox().empty() ? locates_rows(*this) : is_box(*this, getBox());
}
LogicalResult FillOp::verifyRegions() { return is_box(*this, getBox()); }
LogicalResult StoreOp::verifyRegions() { return locates_rows(*this); }
LogicalResult CopyOp::verifyRegions() { return locates_rows(*this); }

LogicalResult DotOp::verify() {
  const int depth = getTransposed() ? columns_of(getRight()) : rows_of(getRight());
  const int width = getTransposed() ? rows_of(getRight()) : columns_of(getRight());
  if (columns_of(getLeft()) != depth || rows_of(getLeft()) != rows_of(getSum()) ||
      width != columns_of(getSum())) {
    return emitOpError("has operands whose shapes do not multiply");
  }
  if (depth % 16 != 0 || width % 16 != 0)
    return emitOpError("needs sides that are multiples of 16");
  if (getLeft().getType().getElementType() != getRight().getType().getElementType())
    return emitOpError("needs factors of one type");
  return mlir::success();
}

LogicalResult MapOp::verifyRegions() {
  llvm::SmallVector<mlir::Type> takes(2, mlir::IntegerType::get(getContext(), 32));
  for (const Value input : getInputs()) {
    if (rows_of(input) != rows_of(getResult()) ||
        (columns_of(input) != 1 && columns_of(input) != columns_of(getResult()))) {
      return emitOpError("has an operand that does not broadcast to its result");
    }
    takes.push_back(type_of(input).getElementType());
  }
  if (getPanel() && (getInputs().empty() || getInputs().front().getType() != getType()))
    return emitOpError("computes one panel, so its first operand must have its result's type");
  return has_signature(*this, takes, {getType().getElementType()});
}

LogicalResult ReduceOp::verifyRegions() {
  if (rows_of(getResult()) != rows_of(getInput()) || columns_of(getResult()) != 1)
    return emitOpError("must give one column of its operand's rows");
  const mlir::Type element = getType().getElementType();
  return has_signature(*this, {element, element}, {element});
}

Value constant(Builder& b, int value) { return arith::ConstantIntOp::create(b, value, 32); }

Value intrinsic(Builder& b, const llvm::Twine& name, mlir::Type result, mlir::ValueRange operands) {
  const mlir::StringAttr callee = b.getStringAttr("llvm." + name);
  if (result) return LLVM::CallIntrinsicOp::create(b, result, callee, operands).getResult(0);
  LLVM::CallIntrinsicOp::create(b, callee, operands);
  return {};
}

Value assembly(Builder& b, const std::string& text, const std::string& constraints,
               mlir::ValueRange operands, mlir::Type result) {
  return LLVM::InlineAsmOp::create(b, result, operands, text, constraints,
                                   /*has_side_effects=*/true,
                                   /*is_align_stack=*/false, LLVM::TailCallKind::None, {}, {})
      .getRes();
}

void when(Builder& b, Value condition, llvm::function_ref<void()> then,
          llvm::function_ref<void()> otherwise) {
  auto branch = scf::IfOp::create(b, condition, /*withElseRegion=*/static_cast<bool>(otherwise));
  const mlir::OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(branch.thenBlock());
  then();
  if (!otherwise) return;
  b.setInsertionPointToStart(branch.elseBlock());
  otherwise();
}

Value pointer_to(Builder& b, Value address) {
  return LLVM::IntToPtrOp::create(b, LLVM::LLVMPointerType::get(b.getContext(), 1), address);
}

mlir::DialectRegistry all_dialects() {
  mlir::DialectRegistry registry;
  registry.insert<TileDialect, arith::ArithDialect, scf::SCFDialect, LLVM::LLVMDialect>();
  return registry;
}

}  // namespace attnc::tile
