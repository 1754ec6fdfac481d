// A PTX kernel, decoded for execution a warp at a time.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace attnc::emulator {

/// A kernel did what it must not, or has PTX that the emulator does not understand.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Type {
  /// Returns the low `bits` of a register, sign-extended if the type is signed.
  uint64_t read(uint64_t x) const { return ((x & mask) ^ sign) - sign; }
  /// Maps a result of `read` to a signed integer that compares in the same order.
  int64_t rank(uint64_t x) const { return static_cast<int64_t>(x ^ bias); }
  bool is_real() const { return name.starts_with('f') || name.starts_with("bf"); }

  std::string_view name;
  int bits = 0;
  uint64_t mask = 0, sign = 0, bias = 0;
};

class Warp;
struct Instruction;

/// A bit for each lane.
using Lanes = uint32_t;
using Action = void (*)(Warp&, const Instruction&, Lanes);

/// All the lanes that have not exited must reach a collective or a barrier together.
enum class Flow : uint8_t { alone, branch, exit, collective, barrier };

struct Instruction {
  Action action = nullptr;
  Flow flow = Flow::alone;
  bool negated = false;
  int guard = -1;
  int target = 0;

  /// Each operand is a row of the register file. They are in PTX's order, with vectors flattened.
  std::vector<int> operands;
  int operand_count = 0;
  int first_vector = 0, second_vector = 0;  ///< The lengths of the first two operands.
  std::array<int64_t, 3> offsets{};         ///< The constant offsets of its addresses.

  Type type, source;  ///< The first and last type suffixes.
  int line = 0;
};

/// Constants, parameters and special registers get rows of the register file too, so that all
/// operands are alike.
struct Program {
  enum Row : uint8_t { kDiscard, kThread, kBlockX, kBlockY, kBlockZ, kSharedBase, kFirstFree };

  struct Parameter {
    int row, bytes;
  };

  /// Reads a module of one kernel. An instruction that is not emulated is a Fault at once, even if
  /// it would never run.
  explicit Program(std::string_view ptx);

  std::string name;
  int capability = 0;
  bool is_specific = false;   ///< Whether it runs on that capability alone, as sm_90a does.
  bool has_products = false;  ///< Whether it uses `wgmma`.
  int required_threads = 0;   ///< 0 if any number will do.
  int rows = kFirstFree;
  std::vector<std::pair<int, uint64_t>> constants;
  std::vector<Parameter> parameters;
  std::vector<Instruction> instructions;
};

// Each returns null for an instruction of another kind. `name` is the mnemonic without its types.
Action arithmetic_action(const std::string& name, const Instruction& instruction);
Action memory_action(const std::string& name, const Instruction& instruction);
Action barrier_action(const std::string& name);
Action hopper_action(const std::string& name);
Action collective_action(const std::string& mnemonic);
Action product_action(const std::string& mnemonic, const Instruction& instruction);

}  // namespace attnc::emulator
