// `wgmma` of 64 x N x 16, with f32 sums. The layouts are those of the PTX manual.
#include <cstring>

#include "tests/emulator/reals.h"
#include "tests/emulator/warp.h"

namespace attnc::emulator {
namespace {

constexpr int kDepth = 16;
constexpr int kWarpRows = 16;

/// Where things are among an instruction's operands: the sums, the left factor in four registers or
/// as a descriptor, the right one, whether to add, two signs, and whether each factor is
/// transposed.
struct Operands {
  explicit Operands(const Instruction& i)
      : columns(2 * i.first_vector),
        left(i.first_vector),
        right(left + i.second_vector),
        left_is_shared(i.second_vector == 1),
        right_transposed(i.operand_count - 1) {}

  int columns, left, right;
  bool left_is_shared;
  int right_transposed;
};

/// Calls `visit(address, index, k)` for each chunk of eight elements of a factor, from `first` on
/// along its other axis. A chunk runs along k, or along that axis if the factor is transposed.
template <class Visit>
void for_each_chunk(uint64_t descriptor, bool transposed, int first, int count, Visit visit) {
  const auto field = [&](int bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) << 4;
  };
  if (descriptor >> 62 == 0 || (descriptor >> 49 & 7) != 0)
    throw Fault("a descriptor without a swizzle, or with a base offset, is not emulated");
  const uint32_t span = 256 >> (descriptor >> 62);
  const uint32_t leading = field(16);
  const uint32_t stride = field(32);
  for (int n = first; n < first + count; n += transposed ? 8 : 1) {
    for (int k = 0; k < kDepth; k += transposed ? 1 : 8) {
      const uint32_t offset =
          transposed ? (2 * n / span * leading) + (2 * n % span) + (k / 8 * stride) + (k % 8 * span)
                     : (n / 8 * stride) + (n % 8 * span) + (2 * k);
      visit(swizzled(field(0) + offset, span), n - first, k);
    }
  }
}

/// Visits the chunks of both factors as `visit(is_left, transposed, address, index, k)`.
template <class Visit>
void for_each_factor(Warp& warp, const Instruction& i, uint64_t left, uint64_t right, Visit visit) {
  const Operands o(i);
  const auto walk = [&](bool is_left, uint64_t descriptor, int flag, int first, int count) {
    const bool transposed = warp.operand(i, flag)[0] != 0;
    for_each_chunk(descriptor, transposed, first, count, [&](uint32_t address, int n, int k) {
      visit(is_left, transposed, address, n, k);
    });
  };
  if (o.left_is_shared)
    walk(true, left, o.right_transposed - 1, warp.first_thread / kLanes % 4 * kWarpRows, kWarpRows);
  walk(false, right, o.right_transposed, 0, o.columns);
}

uint64_t uniform(const Row& row) {
  if (std::ranges::count(row, row[0]) != kLanes) throw Fault("the lanes disagree on a descriptor");
  return row[0];
}

void start(Warp& warp, const Instruction& i, Lanes /*lanes*/) { warp.products.start(warp, i); }

}  // namespace

void Products::observe(const Instruction& instruction) {
  if (instruction.action == emulator::start) return;
  for (int n = 0; n < instruction.operand_count; ++n) {
    Register& row = rows_[instruction.operands[n]];
    const bool writes = n < instruction.first_vector;
    if (row.accumulating > 0 || (writes && row.multiplying > 0))
      throw Fault("a register is used while its wgmma is in flight");
    if (writes) row.written = fences_;
  }
}

void Products::use_registers(const Instruction& instruction, int change) {
  const Operands o(instruction);
  for (int n = 0; n < (o.left_is_shared ? o.left : o.right); ++n) {
    Register& row = rows_[instruction.operands[n]];
    if (change > 0 && row.written == fences_)
      throw Fault("a wgmma uses a register with no wgmma.fence since it was written");
    if (change > 0 && n >= o.left && row.accumulating > 0)
      throw Fault("a factor is a sum that is in flight");
    (n < o.left ? row.accumulating : row.multiplying) += change;
  }
}

void Products::start(Warp& warp, const Instruction& i) {
  const Operands o(i);
  if (warp.operand(i, o.right + 2)[0] != 1 || warp.operand(i, o.right + 3)[0] != 1)
    throw Fault("a negated factor is not emulated");
  use_registers(i, 1);
  const Product product = {&i, o.left_is_shared ? uniform(warp.operand(i, o.left)) : 0,
                           uniform(warp.operand(i, o.right)),
                           (warp.operand(i, o.right + 1)[0] & 1) != 0};
  for_each_factor(warp, i, product.left, product.right,
                  [&](bool, bool, uint32_t address, int, int) {
                    warp.block.shared.start_product(address, warp.lane(0));
                  });
  groups_.back().push_back(product);
  ++warp.block.counters.products;
}

void Products::wait(Warp& warp, size_t pending) {
  for (; groups_.size() - 1 > pending; groups_.pop_front()) {
    for (const Product& product : groups_.front()) {
      finish(warp, product);
      use_registers(*product.instruction, -1);
    }
  }
}

// The sums, and a left factor in registers, are laid out as those of `mma.sync` are.
void Products::finish(Warp& warp, const Product& product) {
  const Instruction& i = *product.instruction;
  const Operands o(i);
  const auto widen = [bf16 = i.source.name == "bf16"](uint64_t x) {
    return bf16 ? from_bf16(x) : from_f16(x);
  };
  std::array<std::array<double, kWarpRows>, kDepth> a;
  std::array<std::array<double, 256>, kDepth> b;
  for_each_factor(warp, i, product.left, product.right,
                  [&](bool is_left, bool transposed, uint32_t address, int n, int k) {
                    std::array<uint16_t, 8> chunk{};
                    std::memcpy(chunk.data(),
                                warp.block.shared.finish_product(address, warp.lane(0)),
                                sizeof(chunk));
                    for (const uint16_t element : chunk) {
                      (is_left ? a[k][n] : b[k][n]) = widen(element);
                      ++(transposed ? n : k);
                    }
                  });
  for (int lane = 0; lane < kLanes && !o.left_is_shared; ++lane) {
    for (int n = 0; n < 8; ++n) {
      a[(2 * (lane % 4)) + (n % 2) + (8 * (n / 4))][(lane / 4) + (8 * (n / 2 % 2))] =
          widen(warp.operand(i, o.left + (n / 2))[lane] >> (16 * (n % 2)));
    }
  }
  for (int row = 0; row < kWarpRows; ++row) {
    std::array<double, 256> total{};
    for (int k = 0; k < kDepth; ++k) {
      for (int column = 0; column < o.columns; ++column) total[column] += a[k][row] * b[k][column];
    }
    for (int column = 0; column < o.columns; ++column) {
      uint64_t& sum = warp.operand(
          i, (column / 8 * 4) + (row / 8 * 2) + (column % 2))[(row % 8 * 4) + (column % 8 / 2)];
      sum = to_f32(static_cast<float>(total[column] + (product.adds ? from_f32(sum) : 0)));
    }
  }
}

Action product_action(const std::string& mnemonic, const Instruction& instruction) {
  if (!mnemonic.starts_with("wgmma.")) return nullptr;
  if (mnemonic == "wgmma.fence.sync.aligned")
    return [](Warp& warp, const Instruction&, Lanes) { warp.products.fence(); };
  if (mnemonic == "wgmma.commit_group.sync.aligned")
    return [](Warp& warp, const Instruction&, Lanes) { warp.products.commit(); };
  if (mnemonic == "wgmma.wait_group.sync.aligned")
    return [](Warp& warp, const Instruction& i, Lanes) {
      warp.products.wait(warp, warp.operand(i, 0)[0]);
    };
  const std::string shape = "wgmma.mma_async.sync.aligned.m64n" +
                            std::to_string(Operands(instruction).columns) + "k16.f32";
  return mnemonic == shape + ".f16.f16" || mnemonic == shape + ".bf16.bf16" ? start : nullptr;
}

}  // namespace attnc::emulator
