// The last pass of every family. It builds a new body beside the old one, one operation at a time.
// A tile in registers becomes a list of scalars, and a tile in shared memory becomes its byte
// offset.
#pragma once

#include <utility>

#include "compiler/cuda/tile/thread.h"

namespace attnc::tile {

using Values = llvm::SmallVector<Value>;

/// Reports what an earlier pass should have done, and a Lowering relies on.
mlir::LogicalResult check_ready(LLVM::LLVMFuncOp kernel);

class Lowering {
 public:
  Lowering(const Lowering&) = delete;
  Lowering& operator=(const Lowering&) = delete;
  virtual ~Lowering() = default;

  void run();

 protected:
  /// `alignment` is that of shared memory, in bytes.
  Lowering(LLVM::LLVMFuncOp kernel, int alignment);

  /// Lowers products, barriers and whatever else only this family has. Returns whether it did.
  virtual bool lower_own(mlir::Operation* op) = 0;

  /// Lowers `block` at the insertion point, and returns the operands of its terminator.
  Values expand(mlir::Block& block, mlir::ValueRange arguments = {});
  RowLocator locator(mlir::Region& rows);
  /// Returns the offset of that much shared memory.
  int allocate(int bytes) { return std::exchange(shared_bytes_, shared_bytes_ + bytes); }

  bool in_registers(Value tile) const { return fragments_.contains(tile); }
  Fragment& fragment(Value tile) { return fragments_.find(tile)->second; }
  SharedTile shared(Value tile) { return {type_of(tile), scalars_.lookup(tile)}; }
  void define(Value tile, const Fragment& value) { fragments_.insert_or_assign(tile, value); }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  LLVM::LLVMFuncOp kernel_;
  int warps_;
  Builder b_;
  Value shared_memory_;
  Thread thread_;
  mlir::IRMapping scalars_;
  // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  Values flatten(mlir::ValueRange old);
  void bind(mlir::ValueRange old, mlir::ValueRange flat);
  void fill(mlir::Block& block, mlir::Block& from);

  void lower(MapOp op);
  void lower(ReduceOp op);
  void lower(StoreOp op);
  void lower(CopyOp op);
  void lower(AllocOp op);
  void lower(SlotOp op);
  void lower(CommitOp op);
  void lower(WaitOp op);
  void lower(scf::ForOp op);
  void lower(scf::IfOp op);

  llvm::DenseMap<Value, Fragment> fragments_;
  int shared_bytes_ = 0;
};

inline int bytes_of(Value tile) { return 2 * static_cast<int>(type_of(tile).getNumElements()); }

}  // namespace attnc::tile
