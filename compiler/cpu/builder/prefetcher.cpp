#include "compiler/cpu/builder/prefetcher.h"

#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

#include "compiler/lower/relocate.h"
#include "runtime/abi/kernel_abi.h"

namespace attnc::compiler::cpu {
namespace {

using namespace Halide;            // NOLINT(google-build-using-namespace)
using namespace Halide::Internal;  // NOLINT(google-build-using-namespace)

// Progress is counted in steps, in fixed point.
constexpr int kFractionBits = 32;
constexpr const char* kProgress = "prefetch.progress";
constexpr const char* kRate = "prefetch.rate";

/// Halide's own prefetch is non-temporal, which would skip the outer caches.
Stmt prefetch(const Expr& address) {
  constexpr int kRead = 0;
  constexpr int kIntoL1 = 3;
  constexpr int kDataCache = 1;
  return Evaluate::make(Call::make(Int(32), "llvm.prefetch.p0",
                                   {reinterpret(Handle(), address), kRead, kIntoL1, kDataCache},
                                   Call::Extern));
}

Stmt serial_loop(const std::string& name, const Expr& min, const Expr& extent, const Stmt& body) {
  return For::make(name, min, extent, ForType::Serial, Partition::Never, DeviceAPI::None, body);
}

Stmt set_progress(const Expr& value) {
  return Store::make(kProgress, value, 0, {}, const_true(), {});
}

class PrependToLoop : public IRMutator {
 public:
  PrependToLoop(std::string loop, Stmt first) : loop_(std::move(loop)), first_(std::move(first)) {}

  bool found() const { return found_; }

 private:
  using IRMutator::visit;

  Stmt visit(const For* op) override {
    if (!op->name.ends_with("." + loop_) && !op->name.ends_with("." + loop_ + ".rebased"))
      return IRMutator::visit(op);
    found_ = true;
    return serial_loop(op->name, op->min, op->extent, Block::make(first_, op->body));
  }

  std::string loop_;
  Stmt first_;
  bool found_ = false;
};

}  // namespace

Stmt Prefetcher::pace(const Stmt& stmt, const std::string& loop, int work) {
  const Expr before = Variable::make(UInt(64), "prefetch.before");
  const Expr after = before + (Variable::make(UInt(64), kRate) * work);
  const auto due = [](const Expr& progress) { return cast<int32_t>(progress >> kFractionBits); };

  const Expr index = Variable::make(Int(32), "prefetch.index");
  const Expr entry = cast<int32_t>(cast<uint32_t>(index) >> cast<uint32_t>(shift));
  const Expr offset = cast<uint32_t>((index & ((1 << shift) - 1)) * abi::Lookahead::kLine);
  std::vector<Stmt> probes(streams);
  for (int stream = 0; stream < streams; ++stream)
    probes[stream] = prefetch(load(UInt(64), chunks, entry + (stream * stride)) + offset);
  Stmt step = Block::make(probes);
  step = serial_loop("prefetch.index", due(before), due(after) - due(before), step);
  step = LetStmt::make("prefetch.before", load(UInt(64), kProgress, 0),
                       Block::make(step, set_progress(after)));
  PrependToLoop prepend(loop, step);
  Stmt paced = prepend.mutate(stmt);
  has_paced = has_paced || prepend.found();
  return paced;
}

// The rate is rounded down and the start up, so the last step is reached and none beyond it.
Stmt Prefetcher::around(const Stmt& body) const {
  // The results would still be right, and only a benchmark would notice.
  if (!has_paced) throw std::logic_error("a kernel has no loop to pace its prefetches by");
  const Expr rate = (cast<uint64_t>(count) << kFractionBits) / cast<uint64_t>(total_work);
  const Stmt start = set_progress((cast<uint64_t>(first + 1) << kFractionBits) - 1);
  return LetStmt::make(kRate, rate,
                       Allocate::make(kProgress, UInt(64), MemoryType::Register, {1}, const_true(),
                                      Block::make(start, body)));
}

}  // namespace attnc::compiler::cpu
