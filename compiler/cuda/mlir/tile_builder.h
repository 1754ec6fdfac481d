// Builds a kernel in the tile dialect. Its scalar parts are given as Halide expressions.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compiler/cuda/common/kernels.h"
#include "compiler/cuda/mlir/scalars.h"

namespace attnc::compiler::cuda {

inline Halide::Type half_type(dsl::DType type) {
  return type == dsl::DType::f16 ? Halide::Float(16) : Halide::BFloat(16);
}

class TileBuilder {
 public:
  using Tile = mlir::Value;
  using Tiles = llvm::SmallVector<Tile>;

  /// All of the kernel's arguments must already be in `values`. Only blocks that are `active` run.
  /// The kernel's first parameters are `maps` tensor maps.
  TileBuilder(const Symbol& symbol, Values& values, int warps, const Expr& active, int maps);

  /// Sets one of the attributes by which a kernel asks for a pass.
  void ask_for(llvm::StringRef pass) { kernel_->setAttr(pass, b_.getUnitAttr()); }

  Scalars& scalars() { return scalars_; }

  /// In an expression, `i` is the row, `j` is the column, and `x`, `y` and `z` are the elements of
  /// a map's operands.
  const Expr i, j, x, y, z;

  /// Returns a 64-bit value that LLVM cannot know before this point. What is computed from it
  /// then holds no registers until then.
  Expr pin(const Expr& value);

  /// `address` and `exists` are expressions in the row `i`. A `box` is what follows the tensor map
  /// in that of `tile.load`.
  Tile load(int rows, int columns, Halide::Type type, const Expr& address, const Expr& exists,
            int map = 0, const std::vector<Expr>& box = {});
  void store(Tile tile, const Expr& address, const Expr& exists);

  Tile fill(int rows, int columns, const Expr& element) { return map(rows, columns, {}, element); }
  /// Computes each element from those of `inputs`. The result has the first input's shape.
  Tile map(const Tiles& inputs, const Expr& element);
  /// Changes only one run of tile::kPanelColumns columns.
  Tile map_panel(Tile input, int panel, const Expr& element);
  /// Reduces each row with `join`, which is an expression in `x` and `y`.
  Tile reduce(Tile input, const Expr& join);
  Tile dot(Tile left, Tile right, Tile sum, bool transposed = false);

  /// Returns the tiles of `body` if `condition` holds, and `otherwise` if not. All threads of the
  /// block must agree on the condition.
  Tiles when(const Expr& condition, const Tiles& otherwise, const std::function<Tiles()>& body);
  Tile change(const Expr& condition, Tile otherwise, const std::function<Tile()>& body) {
    return when(condition, {otherwise}, [&] { return Tiles{body()}; }).front();
  }
  Tiles loop(const Expr& index, const Expr& begin, const Expr& end, int step, int stages,
             const Tiles& initial, const std::function<Tiles(const Tiles&)>& body);

  Compiled finish(int rows, int columns, bool keep_stages);

 private:
  Tile map(int rows, int columns, const Tiles& inputs, const Expr& element);
  void define(mlir::Region& region, const std::vector<Expr>& takes,
              const std::vector<Expr>& yields);
  void yield_in(mlir::Block& block, const std::function<Tiles()>& body);

  mlir::MLIRContext context_{tile::all_dialects(), mlir::MLIRContext::Threading::DISABLED};
  tile::Builder b_{mlir::UnknownLoc::get(&context_), &context_};
  mlir::OwningOpRef<mlir::ModuleOp> module_;
  mlir::LLVM::LLVMFuncOp kernel_;
  Values& values_;
  Scalars scalars_;
  InstructionSet instructions_;
};

}  // namespace attnc::compiler::cuda
