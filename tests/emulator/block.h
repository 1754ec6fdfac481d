// What the warps of a block share.
#pragma once

#include <map>
#include <vector>

#include "tests/emulator/shared_memory.h"

namespace attnc::emulator {

struct Counters {
  int64_t products = 0;        ///< How many times a warp has run `mma.sync` or `wgmma`.
  int64_t bank_conflicts = 0;  ///< Only `ldmatrix` and `cp.async` are counted.
  int64_t boxes = 0;           ///< How many copies TMA has made.
  int64_t instructions = 0;    ///< How many the warps have run.
  int64_t copied = 0,
          most_copied = 0;  ///< The bytes that `cp.async` read, and the most in a block.
};

/// What the stand-in's cuTensorMapEncodeTiled writes, for elements of 16 bits.
struct TensorMap {
  static constexpr uint32_t kMark = 0x50414D54;

  uint32_t mark;
  uint16_t rank, span;
  const std::byte* data;
  std::array<uint64_t, 5> extents, strides;
  std::array<uint32_t, 5> box;
};

struct Launch {
  std::array<unsigned, 3> grid;
  int threads;
  int shared_base, shared_bytes;    ///< From sm_90 on, the first addresses are reserved.
  std::vector<uint64_t> arguments;  ///< A tensor map's is its place in `maps`.
  std::vector<TensorMap> maps;
  bool is_reversed = false;  ///< Whether the last block runs first.
};

/// An asynchronous copy of 16 bytes that has not been waited for.
struct Copy {
  int thread;
  uint32_t address;
  std::array<std::byte, 16> data;
};

/// One of the 16 that `bar.sync` and `bar.arrive` name.
struct NamedBarrier {
  int expected = 0, arrived = 0, generation = 0;
  const Instruction* place = nullptr;  ///< Where the others wait, if it is for the whole block.
  Clock open, closed;                  ///< Of this generation's arrivals, and of the last one's.
};

struct MemoryBarrier {
  int expected = 0, pending = 0, phase = 0;
  int64_t bytes = 0;  ///< That are expected, and have not landed.
  std::vector<Copy> copies;
  Clock open, closed;
};

struct Block {
  const Launch& launch;
  Counters& counters;
  SharedMemory shared;
  std::array<NamedBarrier, 16> named;
  std::map<uint32_t, MemoryBarrier> barriers;
  int spare_registers = 0;  ///< For each lane, that `setmaxnreg` has given back.
};

}  // namespace attnc::emulator
