#include "runtime/cpu/projection/activations.h"

#include <algorithm>
#include <array>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

/// The widest vector's lanes, which are a multiple of every other's.
constexpr int64_t kGroup = 16;

}  // namespace

Activations::Activations(Arena& arena, const Backend& backend, const Executor& executor,
                         int64_t tokens, int64_t widest)
    : backend_(backend),
      executor_(executor),
      tokens_(tokens),
      words_(
          arena.take<float>(round_up(tokens, kGroup), widest == 0 ? 0 : abi::odd_lines(widest))) {}

template <class Visit>
void Activations::for_each_group(const Stored& stored, Visit visit) const {
  const int64_t stride = stored.stride * element_size(stored.type);
  const Executor executor = executor_.for_work(8.0 * static_cast<double>(tokens_ * stored.width));
  executor.share(ceil_div(tokens_, kGroup), [&](int64_t, Executor::Queue& queue) {
    queue.drain([&](int64_t group) {
      const Range tokens = Range{0, tokens_}.piece(group, kGroup);
      std::array<const void*, kGroup> table{};
      for (int64_t r = 0; r < kGroup; ++r) {
        table.at(r) = static_cast<const std::byte*>(stored.data) +
                      (std::min(tokens.begin + r, tokens.last()) * stride);
      }
      visit(tokens, table.data());
    });
  });
}

RowView<const float> Activations::as_words(const Stored& input, Arithmetic arithmetic) const {
  if (input.width == 0 || (input.type == ATTNC_F32 && arithmetic == Arithmetic::f32))
    return {static_cast<const float*>(input.data), input.stride};
  const abi::TargetKernels& kernels = *backend_.kernels;
  const int32_t width = i32(input.width);
  const int32_t stride = abi::odd_lines(i32(backend_.padded(width) / per_word(arithmetic)));
  for_each_group(input, [&](Range tokens, abi::Rows rows) {
    float* const to = words_ + (tokens.begin * stride);
    if (arithmetic == Arithmetic::f32) {
      call(kernels.widen[kernel_type(input.type)],
           {rows, nullptr, to, 1, stride, i32(tokens.size()), width});
    } else {
      call(kernels.quantisers[arithmetic].quantise[kernel_type(input.type)],
           {.rows = rows,
            .words = to,
            .factor = 1,
            .stride = stride,
            .count = i32(ceil_div(tokens.size(), kernels.lanes)),
            .width = width});
    }
  });
  return {words_, stride};
}

void Activations::narrow(RowView<float> sums, const Stored& output) const {
  for_each_group(output, [&](Range tokens, abi::Rows rows) {
    std::array<float, kGroup> ones{};
    ones.fill(1);
    call(backend_.kernels->narrow[kernel_type(output.type)],
         {sums[tokens.begin], ones.data(), rows, i32(sums.stride), i32(tokens.size()),
          i32(output.width)});
  });
}

}  // namespace attnc::runtime
