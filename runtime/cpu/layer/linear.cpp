#include "runtime/cpu/layer/linear.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

/// Where output `x` has its first weight in the strips. Its others follow, `lanes` apart.
int64_t first_weight_of(int64_t x, int64_t depth, int64_t lanes) {
  return (round_down(x, lanes) * depth) + (x % lanes);
}

template <class Element>
void pack(const attnc_matrix& weight, const std::vector<int64_t>& rows,
          const std::vector<int64_t>& columns, int64_t lanes, void* strips) {
  const int64_t depth = std::ssize(columns);
  auto* const packed = static_cast<Element*>(strips);
  for (int64_t x = 0; x < round_up(std::ssize(rows), lanes); ++x) {
    Element* const to = packed + first_weight_of(x, depth, lanes);
    const bool padding = x >= std::ssize(rows);
    const Element* const from =
        static_cast<const Element*>(weight.data) + (padding ? 0 : rows[x] * weight.row_stride);
    for (int64_t d = 0; d < depth; ++d)
      to[d * lanes] = padding ? 0 : from[columns[d] * weight.column_stride];
  }
}

template <class Element>
void unpack_strips(const attnc_tensor& weight, const std::vector<int64_t>& rows,
                   const std::vector<int64_t>& columns, int64_t lanes, const void* strips) {
  const int64_t depth = std::ssize(columns);
  for (int64_t x = 0; x < std::ssize(rows); ++x) {
    const Element* const from =
        static_cast<const Element*>(strips) + first_weight_of(x, depth, lanes);
    auto* const to = reinterpret_cast<Element*>(row_of(weight, 0, 0, rows[x]));
    for (int64_t d = 0; d < depth; ++d) to[columns[d]] = from[d * lanes];
  }
}

std::vector<float> widened(const Backend& backend, const attnc_matrix& bias,
                           const std::vector<int64_t>& rows) {
  const int64_t width = std::ssize(rows);
  std::vector<float> values(backend.padded(width));
  if (!bias.data || width == 0) return values;
  const int64_t size = element_size(bias.dtype);
  std::vector<std::byte> gathered(width * size);
  for (int64_t x = 0; x < width; ++x) {
    std::memcpy(&gathered[x * size],
                static_cast<const std::byte*>(bias.data) + (rows[x] * bias.column_stride * size),
                size);
  }
  const void* const row = gathered.data();
  call(backend.kernels->widen[kernel_type(bias.dtype)],
       {.rows = &row, .tile = values.data(), .factor = 1, .count = 1, .width = i32(width)});
  return values;
}

}  // namespace

Linear::Linear(const Backend& backend, const attnc_matrix& weight, const attnc_matrix& bias,
               const std::vector<int64_t>& rows, const std::vector<int64_t>& columns)
    : kernel_(&backend.kernels->projection.at(kernel_type(weight.dtype))),
      type_(weight.dtype),
      lanes_(backend.kernels->lanes),
      element_size_(element_size(weight.dtype)),
      depth_(std::ssize(columns)),
      width_(std::ssize(rows)),
      bias_(widened(backend, bias, rows)),
      zeros_(bias_.size()) {
  require_type(*backend.library, weight.dtype);
  const int64_t bytes = backend.padded(width_) * depth_ * element_size_;
  storage_ = allocate(bytes + kCacheLine);
  strips_ = Arena(storage_.get()).take<std::byte>(bytes);
  (element_size_ == 4 ? pack<float> : pack<uint16_t>)(weight, rows, columns, lanes_, strips_);
}

void Linear::unpack(const attnc_tensor& weight, const attnc_tensor& bias,
                    const std::vector<int64_t>& rows, const std::vector<int64_t>& columns) const {
  if (is_present(weight)) {
    zero_rows(weight, 0, 0, {0, weight.shape[kRow]});
    (element_size_ == 4 ? unpack_strips<float> : unpack_strips<uint16_t>)(weight, rows, columns,
                                                                          lanes_, strips_);
  }
  if (is_present(bias)) {
    zero_rows(bias, 0, 0, {0, 1});
    for (int64_t x = 0; x < width_; ++x) static_cast<float*>(bias.data)[rows[x]] = bias_[x];
  }
}

void Linear::multiply_block(const Product& product, Range rows, Range columns) const {
  std::array<const void*, abi::kMaxRowBlock> inputs;   // NOLINT(*-member-init): filled as needed
  std::array<const void*, abi::kMaxRowBlock> biases;   // NOLINT(*-member-init)
  std::array<const void*, abi::kMaxRowBlock> outputs;  // NOLINT(*-member-init)
  for (int64_t r = 0; r < rows.size(); ++r) {
    biases[r] = product.bias + columns.begin;
    outputs[r] = product.output[rows.begin + r] + columns.begin;
  }
  product.depths.for_pieces(kernel_->blocking.depth_block, [&](Range depths) {
    for (int64_t r = 0; r < rows.size(); ++r)
      inputs[r] = product.input[rows.begin + r] + depths.begin;
    call(kernel_->project,
         {.input = inputs.data(),
          .prior = depths.begin == product.depths.begin ? biases.data() : outputs.data(),
          .output = outputs.data(),
          .weights =
              strips_ + (((columns.begin * depth_) + (depths.begin * lanes_)) * element_size_),
          .strip_depth = i32(depth_),
          .rows = i32(rows.size()),
          .depth = i32(depths.size()),
          .width = i32(columns.size())});
  });
}

void Linear::multiply(const Product& product, int64_t rows, const Executor& available) const {
  if (rows == 0 || width_ == 0) return;
  if (product.depths.empty()) {
    for (int64_t r = 0; r < rows; ++r) std::copy_n(product.bias, width_, product.output[r]);
    return;
  }
  const abi::ProjectionBlocking& blocking = kernel_->blocking;
  const Executor executor = available.for_work(static_cast<double>(std::max<int64_t>(rows, 8)) *
                                               static_cast<double>(product.depths.size() * width_));

  // Equal blocks of rows, and narrower blocks of columns if the threads would run short.
  const int64_t row_block =
      round_up(ceil_div(rows, ceil_div(rows, blocking.row_block)), blocking.tile_rows);
  const int64_t row_blocks = ceil_div(rows, row_block);
  const int64_t wanted = executor.threads == 1 ? 1 : ceil_div(6 * executor.threads, row_blocks);
  const int64_t column_block = std::min<int64_t>(
      blocking.column_block, round_up(ceil_div(width_, wanted), blocking.tile_columns));

  // Rows run inside columns, so that a block of weights is read from memory once.
  executor.share(row_blocks * ceil_div(width_, column_block), [&](int64_t, Executor::Queue& queue) {
    queue.drain([&](int64_t task) {
      multiply_block(product, Range{0, rows}.piece(task % row_blocks, row_block),
                     Range{0, width_}.piece(task / row_blocks, column_block));
    });
  });
}

}  // namespace attnc::runtime
