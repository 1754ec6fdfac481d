#include "compiler/cuda/tile/sm90/ring.h"

#include <llvm/Support/FormatVariadic.h>

#include "compiler/cuda/tile/sm90/passes.h"

namespace attnc::tile::sm90 {
namespace {

void synchronise_warp(Builder& b) { assembly(b, "bar.warp.sync -1;", "~{memory}"); }

}  // namespace

void fence_proxies(Builder& b) { assembly(b, "fence.proxy.async.shared::cta;", "~{memory}"); }

Ring::Ring(Builder& b, const Thread& thread, mlir::RankedTensorType type, Place place,
           Value position)
    : b_(b),
      thread_(thread),
      stages_(static_cast<int>(type.getDimSize(0))),
      panels_(static_cast<int>(type.getDimSize(2)) / kPanelColumns),
      bytes_(2 * static_cast<int>(type.getNumElements()) / stages_),
      place_(place),
      position_(position) {
  LLVM::StoreOp::create(b, constant(b, 0), position);
}

Value Ring::position() { return LLVM::LoadOp::create(b_, b_.getI32Type(), position_); }
void Ring::advance() { LLVM::StoreOp::create(b_, thread_.add(position(), 1), position_); }

Value Ring::address_of(Barrier barrier, Value slot) {
  return thread_.add(place_.base,
                     thread_.add(thread_.times(slot, kBarrierBytes), place_.barriers + barrier));
}

void Ring::once(const std::string& instruction, llvm::SmallVector<Value> operands) {
  std::string constraints;
  for (const Value each : operands) constraints += each.getType().isInteger(32) ? "r," : "l,";
  operands.push_back(arith::CmpIOp::create(
      b_, arith::CmpIPredicate::eq, thread_.digit(thread_.index(), 1, kLanes), constant(b_, 0)));
  assembly(b_, llvm::formatv("@${0} {1};", operands.size() - 1, instruction),
           constraints + "b,~{memory}", operands);
}

void Ring::initialise(int consumer_warps) {
  for (int n = 0; n < stages_; ++n) {
    for (const auto& [barrier, count] : {std::pair(kFilled, 1), {kReleased, consumer_warps}}) {
      assembly(b_, llvm::formatv("mbarrier.init.shared::cta.b64 [$0], {0};", count), "r,~{memory}",
               address_of(barrier, constant(b_, n)));
    }
  }
}

// A wait names the parity of a phase. A new barrier counts the phase before its first as complete.
void Ring::wait(Barrier barrier, int laps_ahead) {
  const Value parity = thread_.digit(thread_.add(position(), laps_ahead * stages_), stages_, 2);
  assembly(b_,
           "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [$0], "
           "$1;\n@!done bra again;\n}",
           "r,r,~{memory}", {address_of(barrier, slot()), parity});
}

// The lanes meet before the first of them arrives, so that none is still copying or falls a lap
// behind.
void Ring::fill(mlir::ValueRange box, llvm::function_ref<void(Value)> copy) {
  wait(kReleased, 1);
  const Value filled = address_of(kFilled, slot());
  const auto by_tma = [&] {
    synchronise_warp(b_);
    once(llvm::formatv("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {0}", bytes_), {filled});
    std::string corner = "$3";
    for (size_t n = 2; n < box.size(); ++n) corner += ", $" + std::to_string(n + 2);
    for (int panel = 0; panel < panels_; ++panel) {
      const Value to = thread_.add(place_.base, thread_.add(offset(), panel * bytes_ / panels_));
      llvm::SmallVector<Value> operands = {to, box[0], filled, constant(b_, panel * kPanelColumns)};
      llvm::append_range(operands, box.drop_front(2));
      once("cp.async.bulk.tensor." + std::to_string(box.size() - 1) +
               "d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {" + corner +
               "}], [$2]",
           operands);
    }
  };
  when(b_, box[1], by_tma, [&] {
    copy(offset());
    intrinsic(b_, "nvvm.cp.async.commit.group", {});
    intrinsic(b_, "nvvm.cp.async.wait.group", {}, constant(b_, 0));
    fence_proxies(b_);
    synchronise_warp(b_);
    once("mbarrier.arrive.shared::cta.b64 _, [$0]", {filled});
  });
  advance();
}

Value Ring::acquire() {
  wait(kFilled, 0);
  return offset();
}

void Ring::release() {
  once("mbarrier.arrive.shared::cta.b64 _, [$0]", {address_of(kReleased, slot())});
  advance();
}

}  // namespace attnc::tile::sm90
