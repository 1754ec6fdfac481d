// The consumers are the block's first warp groups, and each has 64 rows of every tile. The producer
// is the first warp of one more group, which gives them most of its registers.
#include "compiler/cuda/tile/lowering.h"

#include <llvm/ADT/TypeSwitch.h>
#include <llvm/Support/FormatVariadic.h>

#include "compiler/cuda/tile/sm90/passes.h"
#include "compiler/cuda/tile/sm90/ring.h"
#include "compiler/cuda/tile/sm90/wgmma.h"

namespace attnc::tile::sm90 {
namespace {

constexpr int kGroupThreads = kGroupWarps * kLanes;
constexpr int kGroupRows = 64;

/// The swizzle repeats after this many bytes, so every tile starts at a multiple of it.
constexpr int kAlignment = 1024;

/// These number the block's named barriers. Each group has one for its turns.
enum NamedBarrier : uint8_t { kWholeBlock, kConsumers, kFirstTurn };

class GroupLowering : public Lowering {
 public:
  explicit GroupLowering(LLVM::LLVMFuncOp kernel)
      : Lowering(kernel, kAlignment),
        groups_(warps_ / kGroupWarps),
        base_(LLVM::PtrToIntOp::create(b_, b_.getI32Type(), shared_memory_)),
        // The shuffle shows ptxas that the lanes agree, so that it uses its uniform registers.
        warp_(intrinsic(b_, "nvvm.shfl.sync.idx.i32", b_.getI32Type(),
                        {constant(b_, -1), thread_.digit(thread_.index(), kLanes, kLanes),
                         constant(b_, 0), constant(b_, kLanes - 1)})),
        group_(arith::DivUIOp::create(b_, warp_, constant(b_, kGroupWarps))),
        next_barrier_(allocate(kAlignment)) {}

 private:
  bool lower_own(mlir::Operation* op) override {
    return llvm::TypeSwitch<mlir::Operation*, bool>(op)
        .Case<SpecializeOp, RingOp, FillOp, AcquireOp, ReleaseOp, DotOp, AwaitOp, BarrierOp,
              TakeTurnOp, PassTurnOp>([&](auto known) {
          emit(known);
          return true;
        })
        .Default(false);
  }

  Ring& ring(Value value) { return *rings_.find(value)->second; }
  Value is(Value value, int n) {
    return arith::CmpIOp::create(b_, arith::CmpIPredicate::eq, value, constant(b_, n));
  }

  void named_barrier(const char* action, Value number, int groups) {
    assembly(b_, llvm::formatv("bar.{0} $0, {1};", action, groups * kGroupThreads), "r,~{memory}",
             number);
  }

  /// A block starts with all 64K registers, divided equally. With one consumer, that is enough.
  void set_registers(bool consumes) {
    if (groups_ == 1) return;
    const int producer = groups_ == 2 ? 24 : 32;
    const int consumer = ((65536 / kGroupThreads) - producer) / groups_ / 8 * 8;
    assembly(b_,
             llvm::formatv("setmaxnreg.{0}.sync.aligned.u32 {1};", consumes ? "inc" : "dec",
                           consumes ? consumer : producer),
             "");
  }

  void emit(SpecializeOp op) {
    when(b_, is(thread_.index(), 0), [&] {
      for (auto& [_, each] : rings_) each->initialise(warps_);
      fence_proxies(b_);
    });
    named_barrier("sync", constant(b_, kWholeBlock), groups_ + 1);
    const bool has_turns =
        op.walk([](TakeTurnOp) { return mlir::WalkResult::interrupt(); }).wasInterrupted();
    const auto produce = [&] {
      set_registers(false);
      when(b_, is(warp_, warps_), [&] { expand(op.getProducer().front()); });
    };
    when(b_, is(group_, groups_), produce, [&] {
      set_registers(true);
      if (has_turns) when(b_, is(group_, groups_ - 1), [&] { emit(PassTurnOp()); });
      expand(op.getConsumers().front());
      if (has_turns) when(b_, is(group_, 0), [&] { emit(TakeTurnOp()); });
    });
    kernel_->setAttr(kWarps, b_.getI32IntegerAttr(warps_ + kGroupWarps));
  }

  void emit(RingOp op) {
    // LLVM keeps a variable in a register only if it is allocated in the first block.
    Builder at_entry = Builder::atBlockBegin(b_.getLoc(), &kernel_.front());
    const Value position =
        LLVM::AllocaOp::create(at_entry, LLVM::LLVMPointerType::get(b_.getContext()),
                               b_.getI32Type(), constant(at_entry, 1));
    const Ring::Place place = {base_, allocate(bytes_of(op)), next_barrier_};
    next_barrier_ += static_cast<int>(op.getType().getDimSize(0)) * Ring::kBarrierBytes;
    rings_[op] = std::make_unique<Ring>(b_, thread_, op.getType(), place, position);
  }

  void emit(FillOp op) {
    const Values box =
        llvm::map_to_vector(op.getBox(), [&](Value each) { return scalars_.lookup(each); });
    const mlir::RankedTensorType all = op.getRing().getType();
    const auto one = mlir::RankedTensorType::get(all.getShape().drop_front(), all.getElementType(),
                                                 all.getEncoding());
    ring(op.getRing()).fill(box, [&](Value offset) {
      Thread(b_, 1, shared_memory_).afresh().copy_in_loop({one, offset}, locator(op.getRows()));
    });
  }

  void emit(AcquireOp op) { scalars_.map(op.getResult(), ring(op.getRing()).acquire()); }
  void emit(ReleaseOp op) { ring(op.getRing()).release(); }

  void emit(DotOp op) {
    const auto address_of = [&](Value tile) { return thread_.add(base_, shared(tile).offset); };
    Factor left;
    if (in_registers(op.getLeft())) {
      for (int k = 0; k < columns_of(op.getLeft()) / 16; ++k)
        llvm::append_range(left.operands, thread_.left_factor(fragment(op.getLeft()), 0, k));
    } else {
      const Value own_rows = thread_.times(group_, kGroupRows * kPanelColumns * 2);
      left = Factor::in_shared(b_, op.getLeft(), thread_.add(address_of(op.getLeft()), own_rows),
                               true);
    }
    Fragment sum = fragment(op.getSum());
    const Factor right =
        Factor::in_shared(b_, op.getRight(), address_of(op.getRight()), op.getTransposed());
    start_product(b_, sum, left, right, op.getRight().getType().getElementType());
    define(op, sum);
    left_factors_[op] = left;
  }

  void emit(AwaitOp op) {
    Fragment sum = fragment(op.getProduct());
    await_product(b_, sum, left_factors_[op.getProduct()], static_cast<int>(op.getPending()));
    define(op, sum);
  }

  void emit(BarrierOp /*op*/) {
    fence_proxies(b_);
    named_barrier("sync", constant(b_, kConsumers), groups_);
  }

  void emit(TakeTurnOp /*op*/) { named_barrier("sync", thread_.add(group_, kFirstTurn), 2); }
  void emit(PassTurnOp /*op*/) {
    named_barrier("arrive",
                  thread_.add(thread_.digit(thread_.add(group_, 1), 1, groups_), kFirstTurn), 2);
  }

  int groups_;
  Value base_, warp_, group_;
  int next_barrier_;
  llvm::MapVector<Value, std::unique_ptr<Ring>> rings_;
  llvm::DenseMap<Value, Factor> left_factors_;
};

mlir::WalkResult check_product(DotOp dot) {
  const int warps = mlir::cast<MmaAttr>(dot.getType().getEncoding()).getWarps();
  const auto suits = [](Value factor) {
    return mlir::isa<MmaAttr>(type_of(factor).getEncoding()) ||
           (type_of(factor).getEncoding() == in_panels(factor) &&
            columns_of(factor) % kPanelColumns == 0);
  };
  if (dot.getAsync() && warps % kGroupWarps == 0 &&
      rows_of(dot) == warps / kGroupWarps * kGroupRows && columns_of(dot) <= 256 &&
      suits(dot.getLeft()) && suits(dot.getRight())) {
    return mlir::success();
  }
  return dot.emitOpError(
      "must be async, with 64 rows for each warp group, up to 256 columns, and whole panels");
}

}  // namespace

mlir::LogicalResult lower_to_warp_groups(LLVM::LLVMFuncOp kernel) {
  if (mlir::failed(check_ready(kernel)) || kernel.walk(check_product).wasInterrupted())
    return mlir::failure();
  GroupLowering(kernel).run();
  return mlir::success();
}

}  // namespace attnc::tile::sm90
