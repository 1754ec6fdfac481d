// A ring of tiles in shared memory. Each slot has two `mbarrier`s: one completes a phase when the
// slot has been filled, and the other when every consumer warp has released it.
#pragma once

#include "compiler/cuda/tile/thread.h"

namespace attnc::tile::sm90 {

/// Orders this thread's writes of shared memory before what TMA and `wgmma` do later.
void fence_proxies(Builder& b);

class Ring {
 public:
  static constexpr int kBarrierBytes = 16;  ///< For each slot.

  struct Place {
    Value base;           ///< The address of shared memory, as an i32.
    int tiles, barriers;  ///< Offsets from there.
  };

  /// `position` points to an i32 of the thread's own, which counts the tiles that it is done with.
  Ring(Builder& b, const Thread& thread, mlir::RankedTensorType type, Place place, Value position);

  /// One thread must do this, before a barrier of the whole block.
  void initialise(int consumer_warps);

  /// A whole warp calls this. `copy(offset)` copies the tile where its box may not be used.
  void fill(mlir::ValueRange box, llvm::function_ref<void(Value)> copy);

  /// Returns the tile's offset in shared memory.
  Value acquire();
  void release();

 private:
  enum Barrier : uint8_t { kFilled = 0, kReleased = 8 };

  Value position();
  void advance();
  Value slot() { return thread_.digit(position(), 1, stages_); }
  Value offset() { return thread_.add(thread_.times(slot(), bytes_), place_.tiles); }
  Value address_of(Barrier barrier, Value slot);
  void wait(Barrier barrier, int laps_ahead);
  /// Runs an instruction on the warp's first lane, without a branch.
  void once(const std::string& instruction, llvm::SmallVector<Value> operands);

  Builder& b_;
  Thread thread_;
  int stages_, panels_, bytes_;
  Place place_;
  Value position_;
};

}  // namespace attnc::tile::sm90
