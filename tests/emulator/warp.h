// The state of 32 threads, and the launch that runs them.
#pragma once

#include <bit>
#include <deque>
#include <span>

#include "tests/emulator/program.h"
#include "tests/emulator/shared_memory.h"

namespace attnc::emulator {

inline constexpr int kLanes = 32;
inline constexpr Lanes kAllLanes = ~Lanes{0};

/// One register of every lane. Bits above an instruction's type may hold anything.
using Row = std::array<uint64_t, kLanes>;

struct Counters {
  int64_t products = 0;        ///< How many times a warp has run `mma.sync`.
  int64_t bank_conflicts = 0;  ///< Only `ldmatrix` and `cp.async` are counted.
};

/// A `cp.async` that has not been waited for.
struct Copy {
  int thread;
  uint32_t address;
  int size;
  std::array<std::byte, 16> data;
};

class Warp {
 public:
  Warp(const Program& program, std::span<Row> registers, int first_thread, SharedMemory& shared,
       Counters& counters)
      : first_thread(first_thread),
        shared(shared),
        counters(counters),
        program_(program),
        registers_(registers) {}

  /// Runs this warp alone to the next barrier. That order is the likeliest to expose a missing one.
  /// Returns the barrier's place in the program, or kEnded.
  int run();
  static constexpr int kEnded = -1;

  Row& operand(const Instruction& instruction, int n) {
    return registers_[instruction.operands[n]];
  }

  int first_thread;
  SharedMemory& shared;
  Counters& counters;
  /// The groups of copies that are in flight. The last has not been committed yet.
  std::deque<std::vector<Copy>> groups{1};

 private:
  struct Path {
    int next;
    Lanes lanes;
  };

  Path take_path();
  void add_path(Path path);
  Lanes enabled(const Instruction& instruction, Lanes lanes) const;
  bool follow(Path& path);

  const Program& program_;
  std::span<Row> registers_;
  std::vector<Path> paths_ = {{0, kAllLanes}};  ///< In the order of the program.
  Lanes alive_ = kAllLanes;
};

struct Launch {
  std::array<unsigned, 3> grid;
  int threads;
  int shared_base, shared_bytes;  ///< From sm_90 on, the first addresses are reserved.
  std::vector<uint64_t> arguments;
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
