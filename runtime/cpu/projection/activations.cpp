#include "runtime/cpu/projection/activations.h"

#include <algorithm>
#include <array>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

constexpr int64_t kGroup = Rounding::kMostRows;

}  // namespace

Activations::Activations(Arena& arena, const Backend& backend, const Executor& executor,
                         int64_t tokens, int64_t widest)
    : backend_(backend),
      executor_(executor),
      tokens_(tokens),
      words_(arena.take<float>(
          tokens, widest == 0 ? 0 : abi::odd_lines(round_up(widest, abi::kDepthGroup)))),
      steps_{arena.take<float>(ceil_div(widest, abi::kDepthGroup), tokens), tokens} {}

template <class Visit>
void Activations::for_each_group(const Stored& stored, Visit visit) const {
  const int64_t stride = stored.stride * element_size(stored.type);
  const Executor executor = executor_.for_work(8.0 * static_cast<double>(tokens_ * stored.width));
  executor.share(ceil_div(tokens_, kGroup), [&](int64_t, Executor::Queue& queue) {
    queue.drain([&](int64_t group) {
      const Range tokens = Range{0, tokens_}.piece(group, kGroup);
      std::array<const void*, kGroup> table{};
      for (int64_t r = 0; r < tokens.size(); ++r)
        table.at(r) = static_cast<const std::byte*>(stored.data) + ((tokens.begin + r) * stride);
      visit(tokens, table.data());
    });
  });
}

Activations::Words Activations::as_words(const Stored& input, const Rounding& rounding) const {
  const Arithmetic arithmetic = rounding.arithmetic();
  if (input.width == 0 || (input.type == ATTNC_F32 && arithmetic == Arithmetic::f32))
    return {{static_cast<const float*>(input.data), input.stride}};
  const RowView<float> words = {words_, abi::odd_lines(rounding.words_in(input.width))};
  for_each_group(input, [&](Range tokens, abi::Rows rows) {
    if (arithmetic == Arithmetic::f32) {
      call(backend_.kernels->widen[kernel_type(input.type)],
           {rows, nullptr, words[tokens.begin], 1, i32(words.stride), i32(tokens.size()),
            i32(input.width)});
      return;
    }
    Range{0, input.width}.for_pieces(rounding.block(), [&](Range depths) {
      rounding.round({rows, input.type, tokens.size(), depths}, Rounding::Side::input,
                     words.from(depths.begin / per_word(arithmetic), tokens.begin),
                     steps_[depths.begin / rounding.block()] + tokens.begin);
    });
  });
  return {{words.data, words.stride}, {steps_.data, steps_.stride}};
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
