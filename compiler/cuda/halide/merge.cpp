// The kernels that merge results over separate keys.
#include <bit>

#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {

#define ARG(member) ATTNC_ATTEND(b.values(), member)

// This is the formula of dsl::merge applied to all splits at once, so that their loads overlap.
// A block takes one row of a tile.
Compiled merge(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::AttendArgs), 128);
  const Work work(b.values(), ARG(tile_rows), ARG(tile_keys));
  const Expr i = b.values().block_y();
  const Expr& splits = work.splits();
  const Expr width = ARG(value_dim);
  const Halide::RDom s(0, splits);
  const auto part = [&](const Expr& x, const Expr& split) {
    return load(Halide::Float(32), advance(work.partial_address(split, i), x, 4));
  };

  b.when(work.is_split() && i < work.row_count(), [&] {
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
#define ARG(member) ATTNC_FIELD(b.values(), MergeArgs, member)

// The result may overwrite a part. A thread reads an element of each part before it writes that
// element, and every log-sum-exp is read before the first barrier.
Compiled merge_results(const Symbol& symbol) {
  using abi::cuda::MergeArgs;
  using Halide::strict_float;
  constexpr int kRows = 8;
  constexpr int kHeadroom = std::bit_width(unsigned{MergeArgs::kParts});
  BlockBuilder b(sizeof(MergeArgs), 128);
  const Expr first = b.values().block_x() * kRows;
  const Expr count = b.values().bind(min(ARG(all_rows) - first, kRows));
  struct Part {
    View out, lse;
    Expr type;
  };
  const auto part_at = [&](size_t offset) {
    return Part{b.values().view(offset + offsetof(MergeArgs::Part, out)),
                b.values().view(offset + offsetof(MergeArgs::Part, lse)),
                b.values().field(Halide::Int(32), offset + offsetof(MergeArgs::Part, type))};
  };
  const auto row_of = [&](const View& tensor, const Expr& i) {
    return tensor.at_flat(first + i, ARG(heads), ARG(rows));
  };
  std::vector<Part> parts(MergeArgs::kParts);
  for (size_t p = 0; p < parts.size(); ++p) parts[p] = part_at(p * sizeof(MergeArgs::Part));
  const Part whole = part_at(offsetof(MergeArgs, whole));

  const Memory logits = b.shared(MergeArgs::kParts, kRows);
  const Memory shares = b.shared(MergeArgs::kParts, kRows);
  const Memory peak = b.shared(kRows);
  const Memory total = b.shared(kRows);
  const Halide::RDom all(0, MergeArgs::kParts);
  b.fill(logits, {MergeArgs::kParts, count}, [&](const Expr& p, const Expr& i) {
    Expr address = Halide::cast<uint64_t>(0);
    for (int n = 0; const Part& part : parts)
      address = select(p == n++, row_of(part.lse, i), address);
    return select(is_set(address), load(Halide::Float(32), address, is_set(address)),
                  -dsl::kInfinity);
  });
  b.barrier();
  b.fill(peak, {count},
         [&](const Expr& i) { return maximum(dsl::at_least(logits.read(all, i), dsl::kLowest)); });
  b.barrier();
  b.fill(shares, {MergeArgs::kParts, count}, [&](const Expr& p, const Expr& i) {
    return dsl::exp_below(logits.read(p, i), peak.read(i), kHeadroom);
  });
  b.barrier();
  b.fill(total, {count}, [&](const Expr& i) {
    const Expr rivals =
        sum(select(strict_float(peak.read(i) - logits.read(all, i) < abi::kNegligibleGap), 1, 0));
    const Expr is_known = rivals < 2 || abs(peak.read(i)) < abi::kTooCoarse;
    return strict_float(sum(shares.read(all, i)) + zero_or_nan(is_known));
  });
  b.barrier();

  const auto epilogue = [&](const Expr& i) {
    return dsl::Epilogue(BlockBuilder::at(peak, i), BlockBuilder::at(total, i), -dsl::kInfinity,
                         kHeadroom);
  };
  b.share(ARG(columns), count, [&](const Expr& x, const Expr& i) {
    Expr value = 0.0f;
    for (int p = 0; const Part& part : parts) {
      // A part that saw no key may hold anything.
      const Expr wanted = strict_float(BlockBuilder::at(logits, p, i) != -dsl::kInfinity);
      const Expr address = advance(row_of(part.out, i), x, size_of(part.type));
      value += BlockBuilder::at(shares, p++, i) * load_widened(part.type, kFloats, address, wanted);
    }
    b.store_as(whole.type, advance(row_of(whole.out, i), x, size_of(whole.type)),
               dsl::weighted_mean(value, epilogue(i).factor, ARG(limit)));
  });
  b.share(select(whole.lse.is_present(), count, 0),
          [&](const Expr& i) { b.store(row_of(whole.lse, i), epilogue(i).log_sum_exp); });
  return b.finish(symbol, kRows);
}

#undef ARG

}  // namespace attnc::compiler::cuda
