#include "runtime/cpu/projection/linear.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

/// With under four vector products for each cache line of weights, there is no arithmetic to hide
/// the reads behind, and prefetches only slow them.
int64_t fewest_rows_to_prefetch(int lanes) { return std::max(2, lanes / 4); }

/// Has room to list a megabyte of weights for a kernel to prefetch.
class NextWeights {  // NOLINT(*-member-init): the room is filled as needed
 public:
  /// The result is valid until the next call.
  abi::Lookahead list(Lookahead::Run block) {
    Arena arena(room_.data());
    Lookahead ahead(arena, std::ssize(room_) - abi::Lookahead::kMaxStreams);
    ahead.clear(block.bytes);
    ahead.add(block);
    ahead.cut_into(abi::Lookahead::kMaxStreams);
    return ahead.take(1);
  }

 private:
  alignas(kCacheLine) std::array<uintptr_t, 1024> room_;
};

bool reads_as_stored(Arithmetic arithmetic, attnc_dtype type) {
  return arithmetic == Arithmetic::f32 || (arithmetic == Arithmetic::bf16 && type == ATTNC_BF16);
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
  const Arithmetic arithmetic = offered(*kernels_, backend.permitted(false));
  if (!reads_as_stored(arithmetic, type()))
    rounded_.emplace(backend, gather(config, slices_, type()), rounding(arithmetic));
}

Arithmetic Linear::offered(const abi::TargetKernels& kernels, Arithmetic permitted) {
  for (const Arithmetic arithmetic : at_least_as_exact(permitted)) {
    if (kernels.narrow_projection[arithmetic].project) return arithmetic;
  }
  return Arithmetic::f32;
}

Arithmetic Linear::fastest(Arithmetic permitted) const {
  const Arithmetic arithmetic = offered(*kernels_, permitted);
  return copy_for(arithmetic) || reads_as_stored(arithmetic, type()) ? arithmetic : Arithmetic::f32;
}

const abi::Projection& Linear::kernel(Arithmetic arithmetic) const {
  return arithmetic == Arithmetic::f32 ? kernels_->projection.at(kernel_type(type()))
                                       : kernels_->narrow_projection[arithmetic];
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

void Linear::multiply_block(const Product& product, Range rows, Range columns,
                            Range next_columns) const {
  std::array<const void*, abi::kMaxRowBlock> inputs;   // NOLINT(*-member-init): filled as needed
  std::array<const void*, abi::kMaxRowBlock> biases;   // NOLINT(*-member-init)
  std::array<const void*, abi::kMaxRowBlock> outputs;  // NOLINT(*-member-init)
  for (int64_t r = 0; r < rows.size(); ++r) {
    biases[r] = product.bias + columns.begin;
    outputs[r] = product.output[rows.begin + r] + columns.begin;
  }
  const Arithmetic arithmetic = product.arithmetic;
  const RoundedWeights* const rounded = copy_for(arithmetic);
  const Strips& weights = rounded ? static_cast<const Strips&>(*rounded) : stored_;
  const Rounding blocks = rounding(arithmetic);
  const bool prefetches = kernel(arithmetic).blocking.prefetch != 0 &&
                          rows.size() >= fewest_rows_to_prefetch(kernels_->lanes);
  const Range first = product.depths.piece(product.depths.begin / blocks.block(), blocks.block());
  NextWeights next;  // NOLINT(*-member-init)
  product.depths.for_pieces(blocks.block(), [&](Range depths) {
    const int64_t block = depths.begin / blocks.block();
    for (int64_t r = 0; r < rows.size(); ++r)
      inputs[r] = product.input.rows[rows.begin + r] + (depths.begin / per_word(arithmetic));
    abi::ProjectArgs args = {.input = inputs.data(),
                             .prior = depths.begin == first.begin ? biases.data() : outputs.data(),
                             .output = outputs.data(),
                             .weights = weights.at(columns.begin, depths.begin),
                             .strip_depth = i32(weights.strip_depth()),
                             .rows = i32(rows.size()),
                             .depth = i32(ceil_div(depths.size(), per_word(arithmetic))),
                             .width = i32(columns.size())};
    if (prefetches) {
      const Range deeper = product.depths.piece(block + 1, blocks.block());
      args.ahead = next.list(deeper.empty() ? weights.run_of(next_columns, first)
                                            : weights.run_of(columns, deeper));
    }
    if (is_integer(arithmetic)) {
      args.depth = i32(blocks.words_in(depths.size()));
      args.input_steps = product.input.steps[block] + rows.begin;
      args.weight_steps = rounded->steps(block) + columns.begin;
      args.offsets = rounded->offsets(block) + columns.begin;
    }
    call(kernel(arithmetic).project, args);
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
  const auto columns_of = [&](int64_t task) {
    return product.outputs.piece(first + (task / row_blocks), column_block);
  };
  executor.share(row_blocks * column_blocks, [&](int64_t, Executor::Queue& queue) {
    queue.drain([&](int64_t task) {
      multiply_block(product, Range{0, rows}.piece(task % row_blocks, row_block), columns_of(task),
                     columns_of(queue.likely_after(task)));
    });
  });
}

}  // namespace attnc::runtime
