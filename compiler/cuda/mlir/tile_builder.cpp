#include "compiler/cuda/mlir/tile_builder.h"

#include "compiler/cuda/mlir/compile.h"

namespace attnc::compiler::cuda {

namespace scf = mlir::scf;
using Tile = TileBuilder::Tile;
using Tiles = TileBuilder::Tiles;

TileBuilder::TileBuilder(const Symbol& symbol, Values& values, int warps, const Expr& active,
                         int maps)
    : i(values.variable()),
      j(values.variable()),
      x(values.variable(Halide::Float(32))),
      y(values.variable(Halide::Float(32))),
      z(values.variable(Halide::Float(32))),
      module_(mlir::ModuleOp::create(b_.getLoc())),
      values_(values),
      scalars_(values, b_),
      instructions_(symbol.instructions) {
  context_.loadAllAvailableDialects();
  b_.setInsertionPointToStart(module_->getBody());
  llvm::SmallVector<mlir::Type> parameters(maps, mlir::LLVM::LLVMPointerType::get(&context_));
  parameters.append(values.words().size(), b_.getI64Type());
  kernel_ = mlir::LLVM::LLVMFuncOp::create(
      b_, symbol.name,
      mlir::LLVM::LLVMFunctionType::get(mlir::LLVM::LLVMVoidType::get(&context_), parameters));
  for (int n = 0; n < maps; ++n) {
    kernel_.setArgAttr(n, "llvm.byval",
                       mlir::TypeAttr::get(mlir::LLVM::LLVMArrayType::get(
                           b_.getI8Type(), sizeof(abi::cuda::TensorMap))));
    kernel_.setArgAttr(n, "llvm.align", b_.getI64IntegerAttr(64));
  }
  kernel_->setAttr(tile::kWarps, b_.getI32IntegerAttr(warps));
  b_.setInsertionPointToStart(kernel_.addEntryBlock(b_));
  for (const auto [word, argument] :
       llvm::zip(values.words(), kernel_.getArguments().drop_front(maps)))
    scalars_.define(word, argument);
  scalars_.define(values.block_x(),
                  tile::intrinsic(b_, "nvvm.read.ptx.sreg.ctaid.x", b_.getI32Type()));
  scalars_.define(values.block_y(),
                  tile::intrinsic(b_, "nvvm.read.ptx.sreg.ctaid.y", b_.getI32Type()));

  auto branch = scf::IfOp::create(b_, scalars_.emit(active), /*withElseRegion=*/false);
  mlir::LLVM::ReturnOp::create(b_, mlir::ValueRange());
  scalars_.end_prologue_at(branch);
  b_.setInsertionPoint(branch.thenYield());
}

void TileBuilder::define(mlir::Region& region, const std::vector<Expr>& takes,
                         const std::vector<Expr>& yields) {
  const mlir::OpBuilder::InsertionGuard guard(b_);
  mlir::Block& block = *b_.createBlock(&region);
  for (const Expr& name : takes)
    scalars_.define(name, block.addArgument(scalars_.type_of(name.type()), b_.getLoc()));
  Tiles values;
  for (const Expr& value : yields) values.push_back(scalars_.emit(value));
  tile::YieldOp::create(b_, values);
}

Expr TileBuilder::pin(const Expr& value) {
  Expr pinned = values_.local(value.type());
  scalars_.define(
      pinned, tile::assembly(b_, "mov.b64 $0, $1;", "=l,l", scalars_.emit(value), b_.getI64Type()));
  return pinned;
}

Tile TileBuilder::load(int rows, int columns, Halide::Type type, const Expr& address,
                       const Expr& exists, int map, const std::vector<Expr>& box) {
  llvm::SmallVector<mlir::Value> operands;
  if (!box.empty()) operands.push_back(kernel_.getArgument(map));
  for (const Expr& each : box) operands.push_back(scalars_.emit(each));
  auto op = tile::LoadOp::create(
      b_, mlir::RankedTensorType::get({rows, columns}, scalars_.type_of(type)), operands);
  define(op.getRows(), {i}, {address, exists});
  return op.getResult();
}

void TileBuilder::store(Tile tile, const Expr& address, const Expr& exists) {
  define(tile::StoreOp::create(b_, tile).getRows(), {i}, {address, exists});
}

Tile TileBuilder::map(int rows, int columns, const Tiles& inputs, const Expr& element) {
  auto op = tile::MapOp::create(
      b_, mlir::RankedTensorType::get({rows, columns}, scalars_.type_of(element.type())), inputs,
      mlir::IntegerAttr());
  std::vector takes = {i, j, x, y, z};
  takes.resize(2 + inputs.size());
  define(op.getElement(), takes, {element});
  return op.getResult();
}

Tile TileBuilder::map(const Tiles& inputs, const Expr& element) {
  return map(tile::rows_of(inputs.front()), tile::columns_of(inputs.front()), inputs, element);
}

Tile TileBuilder::map_panel(Tile input, int panel, const Expr& element) {
  const Tile result = map({input}, element);
  result.getDefiningOp<tile::MapOp>().setPanel(panel);
  return result;
}

Tile TileBuilder::reduce(Tile input, const Expr& join) {
  auto op =
      tile::ReduceOp::create(b_, tile::type_of(input).clone({tile::rows_of(input), 1}), input);
  define(op.getJoin(), {x, y}, {join});
  return op.getResult();
}

Tile TileBuilder::dot(Tile left, Tile right, Tile sum, bool transposed) {
  return tile::DotOp::create(b_, sum.getType(), left, right, sum, transposed, /*async=*/false)
      .getResult();
}

void TileBuilder::yield_in(mlir::Block& block, const std::function<Tiles()>& body) {
  const mlir::OpBuilder::InsertionGuard guard(b_);
  block.clear();
  b_.setInsertionPointToEnd(&block);
  scf::YieldOp::create(b_, body());
}

Tiles TileBuilder::when(const Expr& condition, const Tiles& otherwise,
                        const std::function<Tiles()>& body) {
  if (dsl::is_always(condition)) return body();
  auto branch = scf::IfOp::create(b_, mlir::TypeRange(mlir::ValueRange(otherwise)),
                                  scalars_.emit(condition), /*withElseRegion=*/true);
  yield_in(*branch.thenBlock(), body);
  yield_in(*branch.elseBlock(), [&] { return otherwise; });
  return branch.getResults();
}

Tiles TileBuilder::loop(const Expr& index, const Expr& begin, const Expr& end, int step, int stages,
                        const Tiles& initial, const std::function<Tiles(const Tiles&)>& body) {
  const std::array bounds = {scalars_.emit(begin), scalars_.emit(end), scalars_.emit(step)};
  auto op = scf::ForOp::create(b_, bounds[0], bounds[1], bounds[2], initial);
  op->setAttr(tile::kStages, b_.getI32IntegerAttr(stages));
  scalars_.define(index, op.getInductionVar());
  yield_in(*op.getBody(), [&] { return body(Tiles(op.getRegionIterArgs())); });
  return op.getResults();
}

Compiled TileBuilder::finish(int rows, int columns, bool keep_stages) {
  tile::Program program = tile::compile(*module_, instructions_, keep_stages);
  return {.ptx = std::move(program.ptx),
          .threads = program.threads,
          .shared_bytes = program.shared_bytes,
          .rows = rows,
          .columns = columns,
          .stages = std::move(program.stages)};
}

}  // namespace attnc::compiler::cuda
