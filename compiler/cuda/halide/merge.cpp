// The kernel that merges split keys. Each block merges one row's partial results.
#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {

#define ARG(member) ATTNC_ATTEND(b.values(), member)

// This is the formula of dsl::merge applied to all splits at once, so that their loads overlap.
Compiled merge(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::AttendArgs), 128);
  const Work work(b.values(), ARG(tile_rows));
  const Expr i = b.values().block_y();
  const Expr splits = ARG(splits);
  const Expr width = ARG(value_dim);
  const Halide::RDom s(0, splits);
  const auto part = [&](const Expr& x, const Expr& split) {
    return load(Halide::Float(32), advance(work.partial_address(split, i), x, 4));
  };

  b.when(i < work.row_count(), [&] {
    const Memory maxima = b.shared(abi::cuda::kMaxSplits);
    // Each thread has a copy, which saves a barrier.
    const Memory peak = b.shared(abi::cuda::kMaxSplits);
    const Memory shares = b.shared(abi::cuda::kMaxSplits);
    b.fill(maxima, {splits}, [&](const Expr& split) { return part(width, split); });
    b.barrier();
    b.fill(peak, {splits}, [&](const Expr&) { return maximum(maxima.read(s)); });
    b.fill(shares, {splits},
           [&](const Expr& split) { return dsl::exp_below(maxima.read(split), peak.read(split)); });
    b.barrier();

    // The sum is stored after the values and the maximum, and takes the same weights.
    const Memory totals = b.shared(dsl::kMaxHeadDim + 2);
    b.fill(totals, {width + 2}, [&](const Expr& x) { return sum(shares.read(s) * part(x, s)); });
    b.barrier();
    const dsl::Epilogue row =
        work.epilogue(i, BlockBuilder::at(peak, 0), BlockBuilder::at(totals, width + 1));
    b.share(width, [&](const Expr& x) {
      b.store_as(ARG(type), advance(work.row_address(work.out, i), x, size_of(ARG(type))),
                 dsl::weighted_mean(BlockBuilder::at(totals, x), row.factor, ARG(limit)));
    });
    b.share(select(work.lse.is_present(), 1, 0),
            [&](const Expr&) { b.store(work.row_address(work.lse, i), row.log_sum_exp); });
  });
  return b.finish(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
