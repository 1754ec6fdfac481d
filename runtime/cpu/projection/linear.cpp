#include "runtime/cpu/projection/linear.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

bool permits_bf16(Arithmetic permitted) {
  return std::ranges::count(at_least_as_exact(permitted), Arithmetic::bf16) > 0;
}

int64_t height_of(const std::vector<Slice>& slices) {
  int64_t height = 0;
  for (const Slice& slice : slices) height += std::ssize(slice.rows);
  return height;
}

Gathered gather(const attnc_layer_config& config, const std::vector<Slice>& slices,
                attnc_dtype type) {
  Gathered weight = {type, slices.front().columns};
  for (const Slice& slice : slices) weight.add(matrix_of(config, slice.role), slice.rows);
  return weight;
}

/// An absent bias is zeros.
void append_widened(const Backend& backend, const attnc_matrix& bias,
                    const std::vector<int64_t>& rows, std::vector<float>& to) {
  const int64_t start = std::ssize(to);
  const int64_t width = std::ssize(rows);
  to.resize(start + backend.padded(width));
  if (bias.data && width > 0) {
    const int64_t size = element_size(bias.dtype);
    std::vector<std::byte> gathered(width * size);
    for (int64_t x = 0; x < width; ++x) {
      std::memcpy(&gathered[x * size],
                  static_cast<const std::byte*>(bias.data) + (rows[x] * bias.column_stride * size),
                  size);
    }
    const void* const row = gathered.data();
    call(backend.kernels->widen[kernel_type(bias.dtype)],
         {.rows = &row, .tile = &to[start], .factor = 1, .count = 1, .width = i32(width)});
  }
  to.resize(start + width);
}

}  // namespace

Linear::Linear(const Backend& backend, const attnc_layer_config& config, std::vector<Slice> slices)
    : kernels_(backend.kernels),
      slices_(std::move(slices)),
      depth_(std::ssize(slices_.front().columns)),
      width_(height_of(slices_)),
      stored_(backend, gather(config, slices_, matrix_of(config, slices_.front().role).dtype)),
      zeros_(backend.padded(width_)) {
  require_type(*backend.library, type());
  for (const Slice& slice : slices_)
    append_widened(backend, matrix_of(config, slice.role, true), slice.rows, bias_);
  bias_.resize(zeros_.size());
  if (type() != ATTNC_BF16 && may_round(backend, backend.permitted(false)))
    rounded_ = PackedWeights::rounded(backend, gather(config, slices_, type()));
}

bool Linear::may_round(const Backend& backend, Arithmetic permitted) {
  return backend.kernels->bf16_projection.project && permits_bf16(permitted);
}

Arithmetic Linear::fastest(Arithmetic permitted) const {
  const bool offered = kernels_->bf16_projection.project && (rounded_ || type() == ATTNC_BF16);
  return offered && permits_bf16(permitted) ? Arithmetic::bf16 : Arithmetic::f32;
}

const abi::Projection& Linear::kernel(Arithmetic arithmetic) const {
  return arithmetic == Arithmetic::f32 ? kernels_->projection.at(kernel_type(type()))
                                       : kernels_->bf16_projection;
}

void Linear::unpack(const attnc_layer_config& outputs) const {
  stored_.unpack(gather(outputs, slices_, type()));
  const float* value = bias_.data();
  for (const Slice& slice : slices_) {
    auto* const bias =
        static_cast<float*>(const_cast<void*>(matrix_of(outputs, slice.role, true).data));
    for (const int64_t row : slice.rows) {
      if (bias) bias[row] = *value;
      ++value;
    }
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
  const abi::Projection& projection = kernel(product.arithmetic);
  const PackedWeights& weights =
      product.arithmetic != Arithmetic::f32 && rounded_ ? *rounded_ : stored_;
  const int terms = per_word(product.arithmetic);
  const int64_t block = round_up(projection.blocking.depth_block, weights.per_word());
  product.depths.for_pieces(block, [&](Range depths) {
    for (int64_t r = 0; r < rows.size(); ++r)
      inputs[r] = product.input[rows.begin + r] + (depths.begin / terms);
    call(projection.project,
         {.input = inputs.data(),
          .prior = depths.begin == product.depths.begin ? biases.data() : outputs.data(),
          .output = outputs.data(),
          .weights = weights.at(columns.begin, depths.begin),
          .strip_depth = i32(weights.strip_depth()),
          .rows = i32(rows.size()),
          .depth = i32(ceil_div(depths.size(), terms)),
          .width = i32(columns.size())});
  });
}

void Linear::multiply(const Product& product, int64_t rows, const Executor& available) const {
  const int64_t width = product.outputs.size();
  if (rows == 0 || width == 0) return;
  if (product.depths.empty()) {
    for (int64_t r = 0; r < rows; ++r) std::copy_n(product.bias, width_, product.output[r]);
    return;
  }
  const abi::ProjectionBlocking& blocking = kernel(product.arithmetic).blocking;
  const Executor executor = available.for_work(static_cast<double>(std::max<int64_t>(rows, 8)) *
                                               static_cast<double>(product.depths.size() * width));

  // Equal blocks of rows, and narrower blocks of columns if the threads would run short.
  const int64_t row_block =
      round_up(ceil_div(rows, ceil_div(rows, blocking.row_block)), blocking.tile_rows);
  const int64_t row_blocks = ceil_div(rows, row_block);
  const int64_t wanted = executor.threads == 1 ? 1 : ceil_div(6 * executor.threads, row_blocks);
  const int64_t column_block = std::min<int64_t>(
      blocking.column_block, round_up(ceil_div(width, wanted), blocking.tile_columns));

  // Rows run inside columns, so that a block of weights is read from memory once.
  const int64_t first = product.outputs.begin / column_block;
  const int64_t column_blocks = ceil_div(product.outputs.end, column_block) - first;
  executor.share(row_blocks * column_blocks, [&](int64_t, Executor::Queue& queue) {
    queue.drain([&](int64_t task) {
      multiply_block(product, Range{0, rows}.piece(task % row_blocks, row_block),
                     product.outputs.piece(first + (task / row_blocks), column_block));
    });
  });
}

}  // namespace attnc::runtime
