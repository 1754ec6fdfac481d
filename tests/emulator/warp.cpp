#include "tests/emulator/warp.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace attnc::emulator {
namespace {

bool needs_all_lanes(const Instruction& instruction) {
  return instruction.flow >= Flow::collective;
}

void run_block(const Program& program, const Launch& launch, std::span<Row> registers,
               const std::array<unsigned, 3>& block, Counters& counters) {
  Block shared = {launch, counters,
                  SharedMemory(launch.shared_base, launch.shared_bytes, launch.threads / kLanes)};
  std::vector<Warp> warps;
  for (int first = 0; first < launch.threads; first += kLanes) {
    const std::span<Row> own = registers.subspan(warps.size() * program.rows, program.rows);
    std::iota(own[Program::kThread].begin(), own[Program::kThread].end(), first);
    for (int axis = 0; axis < 3; ++axis) own[Program::kBlockX + axis].fill(block.at(axis));
    own[Program::kSharedBase].fill(launch.shared_base);
    warps.emplace_back(program, own, first, shared);
  }
  for (bool progress = true; std::exchange(progress, false);) {
    for (Warp& warp : warps) progress = warp.run() || progress;
  }
  std::string waiting;
  for (const Warp& warp : warps) {
    if (!warp.has_ended()) waiting += " " + std::to_string(warp.line());
  }
  if (!waiting.empty())
    throw Fault(program.name + " has a deadlock, with warps at lines" + waiting);
  for (const auto& [address, barrier] : shared.barriers) {
    if (!barrier.copies.empty()) throw Fault(program.name + " ends while a copy is in flight");
  }
}

}  // namespace

// ptxas gives a kernel that uses `setmaxnreg` all the registers that its block can start with.
Warp::Warp(const Program& program, std::span<Row> registers, int first_thread, Block& block)
    : first_thread(first_thread),
      block(block),
      products(program),
      registers_held(65536 / block.launch.threads / 8 * 8),
      program_(program),
      registers_(registers) {}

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

void Warp::follow(Path& path) {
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
      if (products.are_in_flight()) throw Fault("a warp ends while a wgmma is in flight");
      alive_ &= ~lanes;
      path.lanes &= ~lanes;
      break;
    case Flow::collective:
    case Flow::barrier:
      if (lanes != (instruction.flow == Flow::barrier ? alive_ : kAllLanes))
        throw Fault("a collective instruction lacks some lanes");
      [[fallthrough]];
    case Flow::alone:
      if (program_.has_products) products.observe(instruction);
      instruction.action(*this, instruction, lanes);
  }
  if (must_wait) {
    --path.next;
  } else {
    ++steps_;
    ++block.counters.instructions;
  }
}

bool Warp::run() {
  const auto before = std::pair(steps_, awaited_generation);
  for (must_wait = false; alive_ != 0 && !must_wait;) {
    Path path = take_path();
    try {
      follow(path);
      while (!must_wait && paths_.empty() && path.lanes != 0) follow(path);
    } catch (const Fault& fault) {
      throw Fault(program_.name + ", line " +
                  std::to_string(program_.instructions[path.next - 1].line) + ": " + fault.what());
    }
    add_path(path);
  }
  return before != std::pair(steps_, awaited_generation);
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
      for (unsigned n = 0; n < launch.grid[0]; ++n) {
        const unsigned x = launch.is_reversed ? launch.grid[0] - 1 - n : n;
        const int64_t before = counters.copied;
        run_block(program, launch, registers, {x, y, z}, counters);
        counters.most_copied = std::max(counters.most_copied, counters.copied - before);
      }
    }
  }
}

}  // namespace attnc::emulator
