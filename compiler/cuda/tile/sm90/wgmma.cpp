#include "compiler/cuda/tile/sm90/wgmma.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>
#include <mlir/IR/Matchers.h>

#include "compiler/cuda/tile/sm90/passes.h"

namespace attnc::tile::sm90 {
namespace {

constexpr int kDepth = 16;
constexpr int kRowBytes = 2 * kPanelColumns;

/// A descriptor's addresses and distances count chunks.
int64_t encoded(int bytes) { return bytes / kChunkBytes; }

/// Lists a thread's sums in the order of the instruction: two columns of both rows at a time.
llvm::SmallVector<Value*> in_order(Fragment& sum) {
  llvm::SmallVector<Value*> order;
  for (int n = 0; n < 2 * sum.columns(); ++n)
    order.push_back(&sum.at(n / 2 % 2, (n / 4 * 2) + (n % 2)));
  return order;
}

std::string operand_list(size_t first, size_t count) {
  const auto name = [](size_t n) { return "$" + std::to_string(n); };
  return "{" + llvm::join(llvm::map_range(llvm::seq(first, first + count), name), ", ") + "}";
}

/// Runs PTX whose first operands are the sums. Each keeps its register, which `wgmma` needs.
void update(Builder& b, Fragment& sum, bool reads_sum, const std::string& text,
            mlir::ValueRange others) {
  const llvm::SmallVector<Value*> sums = in_order(sum);
  llvm::SmallVector<std::string> constraints(sums.size(), reads_sum ? "=f" : "=&f");
  llvm::SmallVector<Value> operands(others);
  for (const Value other : others)
    constraints.emplace_back(other.getType().isInteger(64) ? "l" : "r");
  for (size_t n = 0; n < sums.size() && reads_sum; ++n) {
    constraints.push_back(std::to_string(n));
    operands.push_back(*sums[n]);
  }
  const auto type = LLVM::LLVMStructType::getLiteral(
      b.getContext(), llvm::SmallVector<mlir::Type>(sums.size(), b.getF32Type()));
  const Value all = assembly(b, text, llvm::join(constraints, ",") + ",~{memory}", operands, type);
  for (const auto [n, each] : llvm::enumerate(sums))
    *each = LLVM::ExtractValueOp::create(b, all, static_cast<int64_t>(n));
}

}  // namespace

// A descriptor has the address at bit 0, the distance between panels at 16, that between groups of
// eight rows at 32, and the swizzle at 62.
Factor Factor::in_shared(Builder& b, Value tile, Value address, bool depth_along_rows) {
  const int panel_bytes = rows_of(tile) * kRowBytes;
  const int64_t layout =
      (encoded(panel_bytes) << 16) | (encoded(8 * kRowBytes) << 32) | (int64_t{1} << 62);
  const Value within = arith::AndIOp::create(b, address, constant(b, 0x3FFFF));
  const Value chunk = arith::DivUIOp::create(b, within, constant(b, kChunkBytes));
  const Value start = arith::ExtUIOp::create(b, b.getI64Type(), chunk);
  Factor factor = {
      .operands = {arith::OrIOp::create(b, start, arith::ConstantIntOp::create(b, layout, 64))},
      .is_transposed = !depth_along_rows};
  for (int k = 0; k < (depth_along_rows ? columns_of(tile) : rows_of(tile)); k += kDepth) {
    const int bytes = depth_along_rows ? (k / kPanelColumns * panel_bytes) + (k % kPanelColumns * 2)
                                       : k * kRowBytes;
    factor.offsets.push_back(static_cast<int>(encoded(bytes)));
  }
  return factor;
}

// The fence and all steps are one statement, so that LLVM can put no write of a register among
// them.
void start_product(Builder& b, Fragment& sum, const Factor& left, const Factor& right,
                   mlir::Type element) {
  const bool adds = !llvm::all_of(
      sum.values(), [](Value each) { return mlir::matchPattern(each, mlir::m_AnyZeroFloat()); });
  const size_t count = sum.values().size();
  const bool left_is_shared = !left.offsets.empty();
  std::string text = "{\n.reg .b64 left;\n.reg .b64 right;\nwgmma.fence.sync.aligned;\n";
  for (size_t k = 0; k < right.offsets.size(); ++k) {
    text += llvm::formatv("add.s64 right, ${0}, {1};\n", count, right.offsets[k]);
    if (left_is_shared)
      text += llvm::formatv("add.s64 left, ${0}, {1};\n", count + 1, left.offsets[k]);
    text += llvm::formatv(
        "wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {2}, {3}, right, {4}, 1, 1, {5}{6};\n",
        2 * count, element.isF16() ? "f16" : "bf16", operand_list(0, count),
        left_is_shared ? "left" : operand_list(count + 1 + (4 * k), 4), adds || k > 0 ? 1 : 0,
        left_is_shared ? "0, " : "", right.is_transposed ? 1 : 0);
  }
  llvm::SmallVector<Value> factors = right.operands;
  llvm::append_range(factors, left.operands);
  update(b, sum, adds, text + "wgmma.commit_group.sync.aligned;\n}", factors);
}

// The left factor's registers are operands, so that nothing overwrites them before this.
void await_product(Builder& b, Fragment& sum, const Factor& left, int pending) {
  update(b, sum, true, llvm::formatv("wgmma.wait_group.sync.aligned {0};", pending),
         left.offsets.empty() ? mlir::ValueRange(left.operands) : mlir::ValueRange());
}

}  // namespace attnc::tile::sm90
