#include "runtime/cpu/tiles/mask_summary.h"

#include <algorithm>
#include <atomic>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

constexpr uint8_t kMixed = abi::kSomeVisible | abi::kSomeNonZero;
constexpr uint8_t kUnread = 0;  // A cell that has been read has at least one flag.

// This covers 2^29 pairs. A larger mask is read for each head.
constexpr double kMostCells = 1 << 20;

/// `kHidden` is the bits of -infinity, or of false.
template <class Bits, Bits kHidden>
uint8_t flags_of(const void* row, Range columns) {
  Bits visible = 0;
  Bits non_zero = 0;
  for (int64_t j = columns.begin; j < columns.end; ++j) {
    const Bits x = static_cast<const Bits*>(row)[j];
    visible |= x ^ kHidden;
    non_zero |= kHidden == 0 ? x == 0 : static_cast<Bits>(x << 1);
  }
  return (visible != 0 ? abi::kSomeVisible : 0) | (non_zero != 0 ? abi::kSomeNonZero : 0);
}

}  // namespace

uint8_t mask_flags(attnc_dtype type, const void* row, Range columns) {
  switch (type) {
    case ATTNC_F32: return flags_of<uint32_t, 0xFF800000>(row, columns);
    case ATTNC_F16: return flags_of<uint16_t, 0xFC00>(row, columns);
    case ATTNC_BF16: return flags_of<uint16_t, 0xFF80>(row, columns);
    default: return flags_of<uint8_t, 0>(row, columns);
  }
}

MaskSummary::MaskSummary(Arena& arena, const Extents& largest)
    : capacity_(static_cast<int64_t>(
          std::min(static_cast<double>(largest.sequences * ceil_div(largest.q_length, kRows)) *
                       static_cast<double>(ceil_div(largest.kv_length, kColumns)),
                   kMostCells))),
      cells_(arena.take<uint8_t>(capacity_)) {}

bool MaskSummary::start(const Problem& problem) {
  if (!is_present(problem.args.mask) || is_empty(problem.args.mask) || problem.has_indices())
    return false;
  mask_ = broadcast(problem.args.mask);
  if (mask_.strides[kHead] != 0 || mask_.strides[kColumn] == 0) return false;
  for (const Axis axis : {kBatch, kRow}) {
    if (mask_.strides[axis] == 0) mask_.shape[axis] = 1;
  }
  rows_ = ceil_div(std::min(mask_.shape[kRow], problem.extents.q_length), kRows);
  columns_ = ceil_div(std::min(mask_.shape[kColumn], problem.extents.kv_length), kColumns);
  if (rows_ * columns_ > capacity_ / mask_.shape[kBatch]) return false;
  std::fill_n(cells_, mask_.shape[kBatch] * rows_ * columns_, kUnread);
  return true;
}

int32_t MaskSummary::flags(int64_t sequence, Range queries, Range keys) const {
  const int64_t batch = mask_.shape[kBatch] == 1 ? 0 : sequence;
  if (mask_.shape[kRow] == 1) queries = {0, 1};
  uint8_t all = 0;
  for (int64_t row = queries.begin / kRows; row * kRows < queries.end; ++row) {
    for (int64_t column = keys.begin / kColumns; column * kColumns < keys.end; ++column) {
      const std::atomic_ref cell(cells_[(((batch * rows_) + row) * columns_) + column]);
      uint8_t found = cell.load(std::memory_order_relaxed);
      if (found == kUnread) {
        found = scan(batch, Range{0, mask_.shape[kRow]}.piece(row, kRows),
                     Range{0, mask_.shape[kColumn]}.piece(column, kColumns));
        cell.store(found, std::memory_order_relaxed);
      }
      all |= found;
      if (all == kMixed) return all;
    }
  }
  return all;
}

uint8_t MaskSummary::scan(int64_t batch, Range rows, Range columns) const {
  uint8_t all = 0;
  for (int64_t i = rows.begin; i < rows.end && all != kMixed; ++i)
    all |= mask_flags(mask_.dtype, row_of(mask_, batch, 0, i), columns);
  return all;
}

}  // namespace attnc::runtime
