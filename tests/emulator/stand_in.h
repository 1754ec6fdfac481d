// What tests can see and do inside the stand-in for libcuda.so.1.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/emulator/warp.h"

namespace attnc::stand_in {

struct Gpu {
  int capability, multiprocessors, shared_bytes;
};

/// The GPUs, by ordinal. Each has the limits of a real generation, but few multiprocessors.
inline constexpr std::array<Gpu, 4> kGpus = {
    {{80, 6, 163 << 10}, {90, 8, 227 << 10}, {86, 4, 99 << 10}, {75, 4, 64 << 10}}};

struct Launch {
  std::string kernel;
  void* stream;
  int64_t blocks;
};

struct Controls {
  std::map<std::string, int> calls;  ///< How often each function has been called.
  std::string failing;               ///< A function that fails, as if out of memory.
  std::vector<Launch> launches;
  emulator::Counters counters;
  int live_allocations = 0;
  uint64_t release_threshold = 0;  ///< Of the last pool that was given one.
  int mapping_offset = 0;          ///< From the host's address of some memory to the GPU's.

  /// As in a graph capture: launches go to `graph`, and calls that cannot be captured fail.
  bool reverses_blocks = false;
  bool capturing = false;
  int capture_mode = 0;
  std::vector<std::function<void()>> graph;
};

[[gnu::visibility("default")]] Controls& controls();

}  // namespace attnc::stand_in
