#include "runtime/cpu/projection/rounding.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "runtime/base/arena.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {

Rounding::Rounding(const abi::TargetKernels& kernels, Arithmetic arithmetic, int64_t depth,
                   int64_t longest)
    : kernels_(&kernels.quantisers[arithmetic]), arithmetic_(arithmetic) {
  const int64_t groups = std::max<int64_t>(1, ceil_div(depth, abi::kDepthGroup));
  const int64_t blocks = ceil_div(groups, ceil_div(longest, abi::kDepthGroup));
  block_ = ceil_div(groups, blocks) * abi::kDepthGroup;
}

// The kernel passes over its rows several times, so it gets no more than stay in L1.
void Rounding::round(const Block& block, Side side, RowView<float> words, float* steps) const {
  alignas(kCacheLine) std::array<float, abi::kMaxDepthBlock> spare;  // NOLINT(*-member-init)
  std::array<float, kMostRows> ranges{};
  std::array<float, kMostRows> inverses{};
  std::array<const void*, kMostRows> table{};
  for (int64_t r = 0; r < block.count; ++r) {
    table.at(r) = static_cast<const std::byte*>(block.rows[r]) +
                  (block.depths.begin * element_size(block.type));
  }
  Range{0, block.count}.for_pieces(abi::kMaxDepthBlock / block_, [&](Range some) {
    call(kernels_->round_rows[kernel_type(block.type)], {.rows = &table.at(some.begin),
                                                         .words = words[some.begin],
                                                         .steps = steps + some.begin,
                                                         .ranges = ranges.data(),
                                                         .inverses = inverses.data(),
                                                         .spare = spare.data(),
                                                         .stride = i32(words.stride),
                                                         .count = i32(some.size()),
                                                         .width = i32(block.depths.size()),
                                                         .is_input = side == Side::input ? 1 : 0});
  });
}

}  // namespace attnc::runtime
