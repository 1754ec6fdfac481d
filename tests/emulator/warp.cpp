#include "tests/emulator/warp.h"

#include <algorithm>
#include <numeric>

namespace attnc::emulator {
namespace {

bool needs_all_lanes(const Instruction& instruction) {
  return instruction.flow >= Flow::collective;
}

void run_block(const Program& program, const Launch& launch, std::span<Row> registers,
               const std::array<unsigned, 3>& block, Counters& counters) {
  SharedMemory shared(launch.shared_base, launch.shared_bytes);
  std::vector<Warp> warps;
  for (int first = 0; first < launch.threads; first += kLanes) {
    const std::span<Row> own = registers.subspan(warps.size() * program.rows, program.rows);
    std::iota(own[Program::kThread].begin(), own[Program::kThread].end(), first);
    for (int axis = 0; axis < 3; ++axis) own[Program::kBlockX + axis].fill(block.at(axis));
    own[Program::kSharedBase].fill(launch.shared_base);
    warps.emplace_back(program, own, first, shared, counters);
  }
  for (int stop = 0; stop != Warp::kEnded; shared.pass_barrier()) {
    stop = warps.front().run();
    for (Warp& warp : std::span(warps).subspan(1)) {
      if (warp.run() != stop) throw Fault("the warps of a block do not meet at the same barrier");
    }
  }
}

}  // namespace

// The path that is earliest in the program runs first, so that diverged lanes soon meet again.
Warp::Path Warp::take_path() {
  const auto ready = std::ranges::find_if(paths_, [&](const Path& path) {
    return path.lanes == alive_ || !needs_all_lanes(program_.instructions.at(path.next));
  });
  if (ready == paths_.end()) throw Fault("the lanes of a warp do not meet where they must");
  const Path path = *ready;
  paths_.erase(ready);
  return path;
}

void Warp::add_path(Path path) {
  if (path.lanes == 0) return;
  const auto place = std::ranges::lower_bound(paths_, path.next, {}, &Path::next);
  if (place != paths_.end() && place->next == path.next) {
    place->lanes |= path.lanes;
  } else {
    paths_.insert(place, path);
  }
}

Lanes Warp::enabled(const Instruction& instruction, Lanes lanes) const {
  if (instruction.guard < 0) return lanes;
  Lanes set = 0;
  for (int lane = 0; lane < kLanes; ++lane)
    set |= (registers_[instruction.guard][lane] & 1) << lane;
  return lanes & (instruction.negated ? ~set : set);
}

/// Runs one instruction. Returns whether it was a barrier.
bool Warp::follow(Path& path) {
  const Instruction& instruction = program_.instructions.at(path.next++);
  const Lanes lanes = enabled(instruction, path.lanes);
  switch (instruction.flow) {
    case Flow::branch:
      if (lanes == path.lanes) {
        path.next = instruction.target;
      } else {
        add_path({instruction.target, lanes});
        path.lanes &= ~lanes;
      }
      break;
    case Flow::exit:
      alive_ &= ~lanes;
      path.lanes &= ~lanes;
      break;
    case Flow::collective:
      if (lanes != kAllLanes) throw Fault("a collective instruction lacks some lanes");
      [[fallthrough]];
    case Flow::alone: instruction.action(*this, instruction, lanes); break;
    case Flow::barrier: return true;
  }
  return false;
}

int Warp::run() {
  while (alive_ != 0) {
    Path path = take_path();
    bool at_barrier = false;
    try {
      at_barrier = follow(path);
      while (!at_barrier && paths_.empty() && path.lanes != 0) at_barrier = follow(path);
    } catch (const Fault& fault) {
      throw Fault(program_.name + ", line " +
                  std::to_string(program_.instructions[path.next - 1].line) + ": " + fault.what());
    }
    add_path(path);
    if (at_barrier) return path.next;
  }
  return kEnded;
}

void run(const Program& program, const Launch& launch, Counters& counters) {
  // Launches reuse this, since a kernel's registers take megabytes and most launches are brief.
  thread_local std::vector<Row> registers;
  const size_t rows = static_cast<size_t>(launch.threads / kLanes) * program.rows;
  registers.resize(std::max(registers.size(), rows));
  for (size_t first = 0; first < rows; first += program.rows) {
    for (const auto& [row, value] : program.constants) registers[first + row].fill(value);
    for (size_t i = 0; i < program.parameters.size(); ++i)
      registers[first + program.parameters[i].row].fill(launch.arguments[i]);
  }
  for (unsigned z = 0; z < launch.grid[2]; ++z) {
    for (unsigned y = 0; y < launch.grid[1]; ++y) {
      for (unsigned x = 0; x < launch.grid[0]; ++x)
        run_block(program, launch, registers, {x, y, z}, counters);
    }
  }
}

}  // namespace attnc::emulator
