// The instructions that the lanes of a warp run together. The layouts are those of the PTX manual.
#include <cstring>
#include <map>

#include "tests/emulator/reals.h"
#include "tests/emulator/warp.h"

namespace attnc::emulator {
namespace {

template <bool Butterfly>
void exchange(Warp& warp, const Instruction& i, Lanes /*lanes*/) {
  if (warp.operand(i, 3)[0] != kLanes - 1 || static_cast<Lanes>(warp.operand(i, 4)[0]) != kAllLanes)
    throw Fault("only shuffles of a whole warp are emulated");
  const Row from = warp.operand(i, 1);
  for (int lane = 0; lane < kLanes; ++lane)
    warp.operand(i, 0)[lane] = from[((Butterfly ? lane : 0) ^ warp.operand(i, 2)[lane]) % kLanes];
}

void elect(Warp& warp, const Instruction& i, Lanes /*lanes*/) {
  warp.operand(i, 0).fill(0);
  warp.operand(i, 1) = {1};
}

// Lanes 8m to 8m + 7 point at the rows of matrix m. Lane l gets elements 2 (l % 4) and the next of
// row l / 4, or if `Transposed`, of that column.
template <bool Transposed>
void load_matrices(Warp& warp, const Instruction& i, Lanes /*lanes*/) {
  const Row addresses = warp.operand(i, i.first_vector);
  for (int m = 0; m < i.first_vector; ++m) {
    std::array<std::array<uint16_t, 8>, 8> matrix{};
    for (int row = 0; row < 8; ++row) {
      const int lane = (8 * m) + row;
      std::memcpy(&matrix[row],
                  warp.block.shared.read(addresses[lane] + i.offsets[0], 16, warp.lane(lane)), 16);
    }
    warp.block.counters.bank_conflicts += count_conflicts(addresses, 8 * m);
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int n) -> uint64_t {
        return Transposed ? matrix[(2 * (lane % 4)) + n][lane / 4]
                          : matrix[lane / 4][(2 * (lane % 4)) + n];
      };
      warp.operand(i, m)[lane] = element(0) | (element(1) << 16);
    }
  }
}

// D (16 x 8) = A (16 x 16) B (16 x 8) + C, whose operands are 4, 4, 2 and 4 registers.
template <float (*Widen)(uint64_t)>
void multiply(Warp& warp, const Instruction& i, Lanes /*lanes*/) {
  std::array<std::array<float, 16>, 16> a;
  std::array<std::array<float, 8>, 16> b;
  std::array<std::array<float, 8>, 16> sum;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane / 4;
    const int pair = 2 * (lane % 4);
    const auto half = [&](int operand, int n) {
      return Widen(warp.operand(i, operand)[lane] >> (16 * (n % 2)));
    };
    for (int n = 0; n < 8; ++n)
      a[group + (8 * (n / 2 % 2))][pair + (n % 2) + (8 * (n / 4))] = half(4 + (n / 2), n);
    for (int n = 0; n < 4; ++n) b[pair + (n % 2) + (8 * (n / 2))][group] = half(8 + (n / 2), n);
    for (int n = 0; n < 4; ++n)
      sum[group + (8 * (n / 2))][pair + (n % 2)] = from_f32(warp.operand(i, 10 + n)[lane]);
  }
  for (int row = 0; row < 16; ++row) {
    // The sum is in f64, since the hardware does not round each product and partial sum to f32.
    std::array<double, 8> total{};
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) total[column] += double{a[row][k]} * b[k][column];
    }
    for (int column = 0; column < 8; ++column)
      sum[row][column] = static_cast<float>(total[column] + sum[row][column]);
  }
  for (int n = 0; n < 4; ++n) {
    for (int lane = 0; lane < kLanes; ++lane)
      warp.operand(i, n)[lane] =
          to_f32(sum[(lane / 4) + (8 * (n / 2))][(2 * (lane % 4)) + (n % 2)]);
  }
  ++warp.block.counters.products;
}

// Each thread has groups of its own on a GPU. One list serves the warp here, because no kernel
// commits or waits in only some lanes.
void commit(Warp& warp, const Instruction& /*i*/, Lanes /*lanes*/) { warp.groups.emplace_back(); }

// A copy lands only at its wait, the latest that PTX allows, so that an early read is caught.
void wait(Warp& warp, const Instruction& i, Lanes /*lanes*/) {
  for (; warp.groups.size() - 1 > warp.operand(i, 0)[0]; warp.groups.pop_front()) {
    for (const Copy& copy : warp.groups.front())
      std::memcpy(warp.block.shared.finish_copy(copy.address, 16, {copy.thread, warp.clock},
                                                Proxy::generic),
                  copy.data.data(), 16);
  }
}

}  // namespace

Action collective_action(const std::string& mnemonic) {
  static const std::map<std::string, Action> table = {
      {"shfl.sync.bfly.b32", exchange<true>},
      {"shfl.sync.idx.b32", exchange<false>},
      {"elect.sync", elect},
      {"bar.warp.sync", [](Warp& warp, const Instruction&, Lanes) { warp.release_to(warp.clock); }},
      {"ldmatrix.sync.aligned.m8n8.x4.shared.b16", load_matrices<false>},
      {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", load_matrices<true>},
      {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", multiply<from_f16>},
      {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", multiply<from_bf16>},
      {"cp.async.commit_group", commit},
      {"cp.async.wait_group", wait},
  };
  const auto found = table.find(mnemonic);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace attnc::emulator
