// The state of 32 threads, and the launch that runs them.
#pragma once

#include <bit>
#include <deque>
#include <optional>
#include <span>

#include "tests/emulator/block.h"
#include "tests/emulator/products.h"

namespace attnc::emulator {

inline constexpr Lanes kAllLanes = ~Lanes{0};

/// One register of every lane. Bits above an instruction's type may hold anything.
using Row = std::array<uint64_t, kLanes>;

class Warp {
 public:
  Warp(const Program& program, std::span<Row> registers, int first_thread, Block& block);

  /// Runs this warp alone until it must wait. That order is the likeliest to expose a missing
  /// barrier. Returns whether it made any progress.
  bool run();
  bool has_ended() const { return alive_ == 0; }
  /// The line that it waits at.
  int line() const { return program_.instructions.at(paths_.front().next).line; }

  Row& operand(const Instruction& instruction, int n) {
    return registers_[instruction.operands[n]];
  }
  Accessor lane(int lane) const { return {first_thread + lane, clock}; }

  /// Puts all that this warp has done before whoever joins `other` later.
  void release_to(Clock& other) {
    ++clock.after[first_thread / kLanes];
    other.join(clock);
  }

  int first_thread;
  Block& block;
  Clock clock;
  /// The groups of copies that are in flight. The last has not been committed yet.
  std::deque<std::vector<Copy>> groups{1};
  Products products;
  int registers_held;
  /// An action sets this to be run again later, in place of the next instruction.
  bool must_wait = false;
  std::optional<int> awaited_generation;  ///< Of the named barrier that it has arrived at.

 private:
  struct Path {
    int next;
    Lanes lanes;
  };

  Path take_path();
  void add_path(Path path);
  Lanes enabled(const Instruction& instruction, Lanes lanes) const;
  void follow(Path& path);

  const Program& program_;
  std::span<Row> registers_;
  std::vector<Path> paths_ = {{0, kAllLanes}};  ///< In the order of the program.
  Lanes alive_ = kAllLanes;
  int64_t steps_ = 0;
};

/// Global memory is the process's own.
void run(const Program& program, const Launch& launch, Counters& counters);

template <class Visit>
void for_each_lane(Lanes lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

/// Counts the bank conflicts among eight lanes' 16-byte accesses, which a GPU serves together.
inline int count_conflicts(const Row& addresses, int first_lane) {
  unsigned banks = 0;
  for (int lane = first_lane; lane < first_lane + 8; ++lane)
    banks |= 1U << (addresses[lane] / 16 % 8);
  return 8 - std::popcount(banks);
}

}  // namespace attnc::emulator
