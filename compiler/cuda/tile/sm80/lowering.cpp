#include "compiler/cuda/tile/lowering.h"

#include <numeric>

#include "compiler/cuda/tile/sm80/passes.h"

namespace attnc::tile::sm80 {
namespace {

using Registers = std::array<Value, 4>;

/// `ldmatrix` reads the same chunk of eight rows, and the banks hold eight chunks side by side.
/// Rows that are `period` apart would share banks, so the swizzle moves each to its next phase.
SharedAttr swizzle_for(Value tile) {
  const int phases = std::gcd(columns_of(tile) / 8, 8);
  return SharedAttr::get(tile.getContext(), 8 / phases, phases, false);
}

class WarpLowering : public Lowering {
 public:
  explicit WarpLowering(LLVM::LLVMFuncOp kernel) : Lowering(kernel, 128) {}

 private:
  bool lower_own(mlir::Operation* op) override {
    if (auto dot = mlir::dyn_cast<DotOp>(op); dot && !dot.getAsync()) {
      Fragment sum = fragment(dot.getSum());
      multiply(sum, dot.getLeft(), shared(dot.getRight()), dot.getTransposed());
      define(dot, sum);
      return true;
    }
    if (!mlir::isa<BarrierOp>(op)) return false;
    intrinsic(b_, "nvvm.barrier.cta.sync.aligned.all", {}, constant(b_, 0));
    return true;
  }

  Value digit(int divisor, int modulus) { return thread_.digit(thread_.index(), divisor, modulus); }

  // Each group of eight lanes supplies the row addresses of one 8 x 8 matrix. Every lane receives
  // two elements from each of the four matrices.
  Registers load_matrices(Value address, bool transposed) {
    const auto type = LLVM::LLVMStructType::getLiteral(
        b_.getContext(), llvm::SmallVector<mlir::Type>(4, b_.getI32Type()));
    const Value all = intrinsic(
        b_,
        llvm::Twine("nvvm.ldmatrix.sync.aligned.m8n8.x4") + (transposed ? ".trans.b16" : ".b16"),
        type, address);
    Registers registers;
    for (int i = 0; i < 4; ++i) registers.at(i) = LLVM::ExtractValueOp::create(b_, all, i);
    return registers;
  }

  Registers left_factor(const SharedTile& left, const Fragment& sum, int m, int k) {
    const Value row = thread_.add(thread_.times(thread_.warp(), 8 * sum.rows()), digit(1, 16));
    return load_matrices(thread_.address(left, 16 * m, row, 2 * k, digit(16, 2)), false);
  }

  // Loads 16 steps of the reduction for eight columns, and then for the next eight. `mma.sync`
  // wants the reduction's axis contiguous, so `ldmatrix` transposes an operand that is not stored
  // transposed.
  Registers right_factor(const SharedTile& right, bool transposed, int n, int k) {
    if (!transposed) {
      return load_matrices(thread_.address(right, 16 * k, digit(1, 16), 2 * n, digit(16, 2)), true);
    }
    const Value row = thread_.add(digit(1, 8), thread_.times(digit(16, 2), 8));
    return load_matrices(thread_.address(right, 16 * n, row, 2 * k, digit(8, 2)), false);
  }

  void mma(Fragment& sum, int m, int n, const Registers& left, mlir::ValueRange right, bool half) {
    llvm::SmallVector<Value> operands(left.begin(), left.end());
    llvm::append_range(operands, right);
    for (Value& operand : operands) {
      if (half)
        operand = LLVM::BitcastOp::create(b_, mlir::VectorType::get(2, b_.getF16Type()), operand);
    }
    const auto element = [&](int i) -> Value& {
      return sum.at((2 * m) + (i / 2), (2 * n) + (i % 2));
    };
    for (int i = 0; i < 4; ++i) operands.push_back(element(i));
    const auto type = LLVM::LLVMStructType::getLiteral(
        b_.getContext(), llvm::SmallVector<mlir::Type>(4, b_.getF32Type()));
    const Value all =
        intrinsic(b_, llvm::Twine("nvvm.mma.m16n8k16.row.col.") + (half ? "f32.f32" : "bf16"), type,
                  operands);
    for (int i = 0; i < 4; ++i) element(i) = LLVM::ExtractValueOp::create(b_, all, i);
  }

  void multiply(Fragment& sum, Value left, const SharedTile& right, bool transposed) {
    const bool half = right.type.getElementType().isF16();
    const int depth = transposed ? right.columns() : right.rows();
    for (int k = 0; k < depth / 16; ++k) {
      llvm::SmallVector<Registers> lefts;
      for (int m = 0; m < sum.rows() / 2; ++m)
        lefts.push_back(in_registers(left) ? thread_.left_factor(fragment(left), m, k)
                                           : left_factor(shared(left), sum, m, k));
      for (int n = 0; n < sum.columns() / 4; ++n) {
        const Registers rights = right_factor(right, transposed, n, k);
        for (int m = 0; m < sum.rows() / 2; ++m) {
          mma(sum, m, 2 * n, lefts[m], {rights[0], rights[1]}, half);
          mma(sum, m, (2 * n) + 1, lefts[m], {rights[2], rights[3]}, half);
        }
      }
    }
  }
};

}  // namespace

mlir::LogicalResult allocate_swizzled(LLVM::LLVMFuncOp kernel) {
  allocate_shared(kernel, swizzle_for);
  return mlir::success();
}

mlir::LogicalResult lower_to_threads(LLVM::LLVMFuncOp kernel) {
  if (mlir::failed(check_ready(kernel))) return mlir::failure();
  WarpLowering(kernel).run();
  return mlir::success();
}

}  // namespace attnc::tile::sm80
