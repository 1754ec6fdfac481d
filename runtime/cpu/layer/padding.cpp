#include "runtime/cpu/layer/padding.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {

Padding::Padding(Arena& arena, const LayerShape& shape, const attnc_layer_args& given)
    : args_(given),
      queries_{{given.batch, given.length, given.starts}},
      sources_(queries_),
      source_(given.x),
      y_(given.y),
      row_bytes_(element_size(activation_type(given)) * shape.source_width()) {
  const bool cross = shape.kind == LayerShape::Kind::cross;
  const int64_t tokens = token_count(given);
  if (cross) {
    sources_ = {{given.batch, given.context_length, nullptr, given.context != nullptr}};
    source_ = given.context;
  }
  sources_.are_held = shape.kind == LayerShape::Kind::borrowing;
  if (!given.padding) return;
  require(std::max(tokens, sources_.count()) <= kMaxExtent,
          "a padded batch may have at most {} tokens", kMaxExtent);
  rows_ = arena.take<std::byte>(sources_.count(), row_bytes_);
  auto* const starts = arena.take<int32_t>(given.batch + 1);
  if (!starts) return;

  sources_.padding = given.padding;
  sources_.padded_length = sources_.length;
  if (!cross) queries_ = sources_;
  count_tokens(starts);
  // A mask that the sequences share must not be taken for one of the whole ragged batch.
  if (args_.mask.shape[kBatch] == 1) {
    args_.mask.shape[kBatch] = given.batch;
    args_.mask.strides[kBatch] = 0;
  }
  if (!given.skip_padding) return;
  queries_ = sources_;
  args_.x = args_.y = reinterpret_cast<float*>(rows_);
  args_.starts = starts;
  args_.length = sources_.length;
}

void Padding::count_tokens(int32_t* starts) {
  starts[0] = 0;
  for (int64_t b = 0; b < sources_.batch; ++b) {
    const int64_t before = sources_.before(b);
    const int64_t after = sources_.after(b);
    require(before >= 0 && after >= 0 && before + after <= sources_.length,
            "padding[{}] is {} and {}; neither may be negative, nor their sum above the length, {}",
            b, before, after, sources_.length);
    starts[b + 1] = i32(starts[b] + sources_.length - before - after);
  }
  sources_.starts = starts;
  sources_.length = starts[sources_.batch];
}

/// Calls `visit(all, real, gathered)` with a sequence's bytes in the caller's rows, the real ones
/// among those, and where these are gathered.
template <class Visit>
void Padding::for_each_sequence(const Executor& executor, Visit visit) const {
  const int64_t each = sources_.padded_length * row_bytes_;
  executor.for_work(2.0 * static_cast<double>(sources_.batch * each))
      .share(sources_.batch, [&](int64_t, Executor::Queue& queue) {
        queue.drain([&](int64_t b) {
          const Range all = {b * each, (b + 1) * each};
          visit(all,
                Range{all.begin + (sources_.before(b) * row_bytes_),
                      all.end - (sources_.after(b) * row_bytes_)},
                rows_ + (sources_.of(b).begin * row_bytes_));
        });
      });
}

void Padding::gather(const Executor& executor) const {
  if (!args_.padding) return;
  for_each_sequence(executor, [&](Range /*all*/, Range real, std::byte* gathered) {
    std::copy_n(static_cast<const std::byte*>(source_) + real.begin, real.size(), gathered);
  });
}

void Padding::scatter(const Executor& executor) const {
  if (!args_.skip_padding) return;
  auto* const y = static_cast<std::byte*>(y_);
  for_each_sequence(executor, [&](Range all, Range real, const std::byte* gathered) {
    std::fill(y + all.begin, y + real.begin, std::byte{});
    std::copy_n(gathered, real.size(), y + real.begin);
    std::fill(y + real.end, y + all.end, std::byte{});
  });
}

}  // namespace attnc::runtime
