// Loads, stores, atomics and asynchronous copies.
#include <cstring>

#include "tests/emulator/warp.h"

namespace attnc::emulator {
namespace {

/// This checks no bounds. The tests' guard pages catch an access outside a tensor.
std::byte* global(uint64_t address, int size) {
  if ((address & (size - 1)) != 0) throw Fault("an access to global memory is misaligned");
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <class Element, bool Shared>
void load(Warp& warp, const Instruction& i, Lanes lanes) {
  const int count = i.first_vector;
  const int size = count * int{sizeof(Element)};
  const Row& addresses = warp.operand(i, count);
  for_each_lane(lanes, [&](int lane) {
    const uint64_t address = addresses[lane] + i.offsets[0];
    const std::byte* const from =
        Shared ? warp.block.shared.read(address, size, warp.lane(lane)) : global(address, size);
    for (int n = 0; n < count; ++n) {
      Element element = 0;
      std::memcpy(&element, from + (n * sizeof(Element)), sizeof(Element));
      warp.operand(i, n)[lane] = i.type.read(element);
    }
  });
}

template <class Element, bool Shared>
void store(Warp& warp, const Instruction& i, Lanes lanes) {
  const int size = i.second_vector * int{sizeof(Element)};
  for_each_lane(lanes, [&](int lane) {
    const uint64_t address = warp.operand(i, 0)[lane] + i.offsets[0];
    std::byte* const to =
        Shared ? warp.block.shared.write(address, size, warp.lane(lane)) : global(address, size);
    for (int n = 0; n < i.second_vector; ++n)
      std::memcpy(to + (n * sizeof(Element)), &warp.operand(i, 1 + n)[lane], sizeof(Element));
  });
}

template <bool Shared>
Action access(bool loads, int bits) {
  switch (bits) {
    case 8: return loads ? load<uint8_t, Shared> : store<uint8_t, Shared>;
    case 16: return loads ? load<uint16_t, Shared> : store<uint16_t, Shared>;
    case 32: return loads ? load<uint32_t, Shared> : store<uint32_t, Shared>;
    default: return loads ? load<uint64_t, Shared> : store<uint64_t, Shared>;
  }
}

// Blocks run in turn, and so do the lanes here, so every operation is atomic.
template <class Element, class Join>
void update(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    std::byte* const at = global(warp.operand(i, 1)[lane] + i.offsets[0], sizeof(Element));
    Element old = 0;
    std::memcpy(&old, at, sizeof(Element));
    const Element joined = Join{}(old, warp.operand(i, 2)[lane], warp.operand(i, 3)[lane]);
    std::memcpy(at, &joined, sizeof(Element));
    warp.operand(i, 0)[lane] = old;
  });
}

using Add = decltype([](uint64_t old, uint64_t term, uint64_t) { return old + term; });
using Swap = decltype([](uint32_t old, uint32_t expected, uint32_t replacement) {
  return old == expected ? replacement : old;
});

void load_parameter(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    warp.operand(i, 0)[lane] = i.type.read(warp.operand(i, 1)[lane] >> (8 * i.offsets[0]));
  });
}

void start_copy(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    const auto operand = [&](int n) { return warp.operand(i, n)[lane]; };
    Copy copy = {warp.first_thread + lane, static_cast<uint32_t>(operand(0) + i.offsets[0]), {}};
    const auto filled = static_cast<uint32_t>(operand(i.operand_count - 1));
    if (operand(2) != 16 || filled > 16) throw Fault("a copy has a wrong size");
    const std::byte* const from = global(operand(1) + i.offsets[1], 16);
    if (filled > 0) std::memcpy(copy.data.data(), from, filled);
    warp.block.counters.copied += filled;
    warp.block.shared.start_copy(copy.address, 16, warp.lane(lane));
    warp.groups.back().push_back(copy);
  });
  for (int lane = 0; lane < kLanes && lanes == kAllLanes; lane += 8)
    warp.block.counters.bank_conflicts += count_conflicts(warp.operand(i, 0), lane);
}

}  // namespace

Action memory_action(const std::string& name, const Instruction& instruction) {
  if (name == "cp.async.cg.shared.global") return start_copy;
  if (name == "ld.param") return instruction.first_vector == 1 ? load_parameter : nullptr;
  if (name == "atom.add" && instruction.type.bits == 64) return update<uint64_t, Add>;
  if (name == "atom.relaxed.cas" && instruction.type.bits == 32) return update<uint32_t, Swap>;
  if (!name.starts_with("ld") && !name.starts_with("st")) return nullptr;

  std::string space = name.substr(2);
  if (space.ends_with(".v2") || space.ends_with(".v4")) space.erase(space.size() - 3);
  const bool loads = name.starts_with("ld");
  if (space == ".shared") return access<true>(loads, instruction.type.bits);
  // No kernel here converts a shared address, so every generic address is global.
  const bool is_global =
      space.empty() || space == ".global" || space == ".global.nc" || space == ".relaxed.sys";
  return is_global ? access<false>(loads, instruction.type.bits) : nullptr;
}

}  // namespace attnc::emulator
