// The instructions by which warps wait for each other, and for TMA.
#include <cstring>
#include <map>
#include <utility>

#include "tests/emulator/warp.h"

namespace attnc::emulator {
namespace {

/// Returns the generation that the warp has arrived in.
int arrive(Warp& warp, const Instruction& i) {
  NamedBarrier& barrier = warp.block.named.at(warp.operand(i, 0)[0]);
  const bool whole_block = i.operand_count == 1;
  const int expected =
      whole_block ? warp.block.launch.threads : static_cast<int>(warp.operand(i, 1)[0]);
  const Instruction* const place = whole_block ? &i : nullptr;
  if (barrier.arrived > 0 && (barrier.expected != expected || barrier.place != place))
    throw Fault("the warps of a block do not meet at the same barrier");
  barrier.expected = expected;
  barrier.place = place;
  warp.release_to(barrier.open);
  barrier.arrived += kLanes;
  if (barrier.arrived < expected) return barrier.generation;
  barrier.arrived = 0;
  barrier.closed = std::exchange(barrier.open, {});
  return barrier.generation++;
}

void pass(Warp& warp, const Instruction& i, Lanes /*lanes*/) { arrive(warp, i); }

void meet(Warp& warp, const Instruction& i, Lanes /*lanes*/) {
  const NamedBarrier& barrier = warp.block.named.at(warp.operand(i, 0)[0]);
  if (!warp.awaited_generation) warp.awaited_generation = arrive(warp, i);
  warp.must_wait = barrier.generation == warp.awaited_generation;
  if (warp.must_wait) return;
  warp.awaited_generation.reset();
  warp.clock.join(barrier.closed);
}

void fence_proxies(Warp& warp, const Instruction& /*i*/, Lanes /*lanes*/) {
  warp.release_to(warp.clock);
  warp.clock.fenced = warp.clock.after;
}

template <bool Takes>
void set_registers(Warp& warp, const Instruction& i, Lanes /*lanes*/) {
  const int more = static_cast<int>(warp.operand(i, 0)[0]) - warp.registers_held;
  if (Takes ? more < 0 : more > 0) throw Fault("setmaxnreg goes the wrong way");
  warp.must_wait = more > warp.block.spare_registers;
  if (warp.must_wait) return;
  warp.block.spare_registers -= more;
  warp.registers_held += more;
}

uint32_t address_in(Warp& warp, const Instruction& i, int operand, int lane, int nth = 0) {
  return static_cast<uint32_t>(warp.operand(i, operand)[lane] + i.offsets.at(nth));
}

MemoryBarrier& barrier_at(Warp& warp, uint32_t address, int lane) {
  warp.block.shared.read(address, 8, warp.lane(lane));
  const auto found = warp.block.barriers.find(address);
  if (found == warp.block.barriers.end()) throw Fault("an mbarrier is used before its init");
  return found->second;
}

void complete_if_due(MemoryBarrier& barrier) {
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.expected;
  barrier.phase ^= 1;
  barrier.closed = barrier.open;
}

void initialise(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    const uint32_t address = address_in(warp, i, 0, lane);
    const auto count = static_cast<int>(warp.operand(i, 1)[lane]);
    warp.block.shared.write(address, 8, warp.lane(lane));
    warp.block.barriers[address] = {count, count};
  });
}

void invalidate(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    const uint32_t address = address_in(warp, i, 0, lane);
    if (!barrier_at(warp, address, lane).copies.empty())
      throw Fault("an mbarrier ends while a copy is in flight");
    warp.block.barriers.erase(address);
  });
}

template <bool ExpectsBytes>
void signal(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    MemoryBarrier& barrier = barrier_at(warp, address_in(warp, i, 1, lane), lane);
    if (barrier.pending-- == 0) throw Fault("an mbarrier has more arrivals than its count");
    if (ExpectsBytes) barrier.bytes += static_cast<uint32_t>(warp.operand(i, 2)[lane]);
    warp.release_to(barrier.open);
    complete_if_due(barrier);
  });
}

// A box lands only when a warp waits for its phase, so that an early read is caught. The wait
// blocks, where the hardware's would fail and be tried again.
void wait_for_phase(Warp& warp, const Instruction& i, Lanes lanes) {
  if (lanes == 0) return;
  const int lane = std::countr_zero(lanes);
  MemoryBarrier& barrier = barrier_at(warp, address_in(warp, i, 1, lane), lane);
  const auto is_current = [&] {
    return std::cmp_equal(barrier.phase, warp.operand(i, 2)[lane] & 1);
  };
  if (is_current() && barrier.pending == 0 && !barrier.copies.empty()) {
    for (const Copy& copy : std::exchange(barrier.copies, {})) {
      std::memcpy(
          warp.block.shared.finish_copy(copy.address, 16, warp.lane(lane), Proxy::asynchronous),
          copy.data.data(), 16);
      barrier.bytes -= 16;
    }
    if (barrier.bytes < 0) throw Fault("more bytes land than an mbarrier expects");
    warp.release_to(barrier.open);
    complete_if_due(barrier);
  }
  warp.must_wait = is_current();
  if (warp.must_wait) return;
  warp.clock.join(barrier.closed);
  for_each_lane(lanes, [&](int each) { warp.operand(i, 0)[each] = 1; });
}

/// Returns the 16 bytes that start at an element of a box. Those outside the tensor are zeros.
std::array<std::byte, 16> chunk_of(const TensorMap& map, std::span<const int32_t> corner,
                                   uint32_t element) {
  std::array<std::byte, 16> chunk{};
  uint64_t offset = 0;
  uint64_t size = chunk.size();
  for (int axis = 0; std::cmp_less(axis, map.rank); element /= map.box[axis++]) {
    const auto at = static_cast<uint64_t>(int64_t{corner[axis]} + (element % map.box[axis]));
    if (at >= map.extents[axis]) return chunk;
    if (axis == 0) size = std::min(size, 2 * (map.extents[0] - at));
    offset += at * map.strides[axis];
  }
  std::memcpy(chunk.data(), map.data + offset, size);
  return chunk;
}

// The operands are the destination, the tensor map, a coordinate for each axis and the mbarrier.
void copy_box(Warp& warp, const Instruction& i, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) {
    const TensorMap& map = warp.block.launch.maps.at(warp.operand(i, 1)[lane]);
    const uint32_t start = address_in(warp, i, 0, lane);
    if (map.mark != TensorMap::kMark || map.rank != i.operand_count - 3)
      throw Fault("a tensor map does not suit its copy");
    std::vector<int32_t> corner(map.rank);
    uint32_t elements = 1;
    for (int axis = 0; std::cmp_less(axis, map.rank); ++axis) {
      corner[axis] = static_cast<int32_t>(warp.operand(i, 2 + axis)[lane]);
      elements *= map.box[axis];
    }
    if (start % 128 != 0 || corner[0] % 8 != 0) throw Fault("a box is misaligned");
    MemoryBarrier& barrier =
        barrier_at(warp, address_in(warp, i, i.operand_count - 1, lane, 2), lane);
    for (uint32_t element = 0; element < elements; element += 8) {
      const uint32_t address = swizzled(start + (2 * element), map.span);
      warp.block.shared.start_copy(address, 16, warp.lane(lane));
      barrier.copies.push_back({warp.first_thread + lane, address, chunk_of(map, corner, element)});
    }
    ++warp.block.counters.boxes;
  });
}

}  // namespace

Action barrier_action(const std::string& name) {
  if (name == "bar.sync" || name == "barrier.sync") return meet;
  return name == "bar.arrive" ? pass : nullptr;
}

Action hopper_action(const std::string& name) {
  static const std::map<std::string, Action> table = {
      {"fence.proxy.async.shared::cta", fence_proxies},
      {"setmaxnreg.inc.sync.aligned", set_registers<true>},
      {"setmaxnreg.dec.sync.aligned", set_registers<false>},
      {"mbarrier.init.shared::cta", initialise},
      {"mbarrier.inval.shared::cta", invalidate},
      {"mbarrier.arrive.shared::cta", signal<false>},
      {"mbarrier.arrive.expect_tx.shared::cta", signal<true>},
      {"mbarrier.try_wait.parity.shared::cta", wait_for_phase},
  };
  if (const auto found = table.find(name); found != table.end()) return found->second;
  const bool loads_box = name.starts_with("cp.async.bulk.tensor.") &&
                         name.find("d.shared::c") != std::string::npos &&
                         name.ends_with(".global.mbarrier::complete_tx::bytes");
  return loads_box ? copy_box : nullptr;
}

}  // namespace attnc::emulator
