// A warp's share of the `wgmma` products that its warp group has in flight.
#pragma once

#include <deque>
#include <vector>

#include "tests/emulator/program.h"

namespace attnc::emulator {

/// A product is computed only at its wait. Until then its registers and its shared memory are in
/// use.
class Products {
 public:
  explicit Products(const Program& program) : rows_(program.has_products ? program.rows : 0) {}

  bool are_in_flight() const { return groups_.size() > 1 || !groups_.front().empty(); }

  /// Faults if an ordinary instruction touches a register that is in use, and notes what it writes.
  void observe(const Instruction& instruction);

  void fence() { ++fences_; }
  void start(Warp& warp, const Instruction& instruction);
  void commit() { groups_.emplace_back(); }
  void wait(Warp& warp, size_t pending);

 private:
  struct Register {
    int accumulating = 0, multiplying = 0;  // how many products use it in each way
    int written = 0;                        // after how many fences
  };

  struct Product {
    const Instruction* instruction;
    uint64_t left, right;  // the descriptors
    bool adds;
  };

  void use_registers(const Instruction& instruction, int change);
  static void finish(Warp& warp, const Product& product);

  std::vector<Register> rows_;
  int fences_ = 0;
  std::deque<std::vector<Product>> groups_{1};  // The last has not been committed yet.
};

}  // namespace attnc::emulator
