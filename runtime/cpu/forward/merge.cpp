#include "runtime/cpu/forward/merge.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "runtime/base/error.h"
#include "runtime/call/results.h"
#include "runtime/cpu/tiles/partial.h"

namespace attnc::runtime {
namespace {

constexpr int64_t kRowsAtOnce = 64;

void check_shares_are_known(const attnc_merge_args& args) {
  const auto [batch, heads, length, width] = args.out.shape;
  for (int64_t n = 0; n < batch * heads; ++n) {
    for (int64_t row = 0; row < length; ++row) {
      float largest = -INFINITY;
      float second = -INFINITY;
      for (const attnc_tensor& lse : std::span(args.lses, args.parts)) {
        const float value = scalar_of(lse, n / heads, n % heads, row);
        second = std::max(second, std::min(value, largest));
        largest = std::max(largest, value);
      }
      const bool ambiguous =
          std::abs(largest) >= abi::kTooCoarse && largest - second < abi::kNegligibleGap;
      require(
          !ambiguous,
          "two parts of row [{}, {}, {}] have a log-sum-exp of {}, which f32 holds too coarsely "
          "to weigh them; hide keys with a boolean mask or -infinity, not a large number",
          n / heads, n % heads, row, largest);
    }
  }
}

class Merger {
 public:
  Merger(Arena& arena, const Backend& backend, const attnc_merge_args& args)
      : kernels_(*backend.kernels),
        args_(args),
        width_(args.out.shape[kColumn]),
        headroom_(headroom_for(args.parts)),
        total_(arena, kRowsAtOnce, backend.padded(width_)),
        part_(arena, kRowsAtOnce, total_.stride),
        pointers_(arena.take<const void*>(kRowsAtOnce)) {}

  void merge(int64_t batch, int64_t head, Range rows) {
    const auto locate = [&](const attnc_tensor& t) {
      for (int64_t r = 0; r < rows.size(); ++r)
        pointers_[r] = row_of(t, batch, head, rows.begin + r);
      return pointers_;
    };
    total_.clear(rows.size());
    for (int64_t p = 0; p < args_.parts; ++p) {
      call(kernels_.widen[kernel_type(args_.out.dtype)], {.rows = locate(args_.outs[p]),
                                                          .tile = part_.values,
                                                          .factor = std::ldexp(1.0f, -headroom_),
                                                          .stride = i32(part_.stride),
                                                          .count = i32(rows.size()),
                                                          .width = i32(width_)});
      part_.set_logits(kernels_, rows.size(), headroom_, [&](int64_t r) {
        return scalar_of(args_.lses[p], batch, head, rows.begin + r);
      });
      for (int64_t r = 0; r < rows.size(); ++r) {
        if (part_.sum[r] == 0) std::fill_n(part_.values + (r * part_.stride), part_.stride, 0.0f);
      }
      total_.merge(kernels_, part_, rows.size());
    }
    total_.normalize(kernels_, locate(args_.out), args_.out.dtype, rows.size(), width_,
                     largest_finite(args_.out.dtype));
    if (!is_present(args_.lse)) return;
    const float* const lses = total_.take_log_sum_exps(kernels_, rows.size(), headroom_);
    for (int64_t r = 0; r < rows.size(); ++r)
      scalar_of(args_.lse, batch, head, rows.begin + r) = lses[r];
  }

 private:
  const abi::TargetKernels& kernels_;
  const attnc_merge_args& args_;
  int64_t width_;
  int32_t headroom_;
  Partial total_, part_;
  const void** pointers_;
};

}  // namespace

void merge(const Backend& backend, const attnc_merge_args& args) {
  check_merge(args);
  require_type(*backend.library, args.out.dtype);
  if (is_empty(args.out)) return;
  check_shares_are_known(args);
  const auto [batch, heads, length, width] = args.out.shape;
  const Executor executor =
      backend.executor.for_work(8.0 * static_cast<double>(batch * heads * length * width));
  const size_t size = size_of<Merger>(backend, args);
  const Buffer workspace = allocate(executor.threads * size);
  const int64_t pieces = ceil_div(length, kRowsAtOnce);
  executor.share(batch * heads * pieces, [&](int64_t thread, Executor::Queue& queue) {
    Arena arena(workspace.get() + (thread * size));
    Merger merger(arena, backend, args);
    queue.drain([&](int64_t task) {
      merger.merge(task / pieces / heads, task / pieces % heads,
                   Range{0, length}.piece(task % pieces, kRowsAtOnce));
    });
  });
}

}  // namespace attnc::runtime
