#include "runtime/cuda/merge.h"

#include "runtime/call/results.h"
#include "runtime/cuda/launch.h"

namespace attnc::runtime::cuda {
namespace {

using abi::cuda::MergeArgs;

MergeArgs::Part part_of(const attnc_tensor& out, const attnc_tensor& lse) {
  return {view_of(out), view_of(lse), kernel_type(out.dtype)};
}

/// The result of the parts so far, when there are more than one launch can take.
struct Carry {
  Carry(Arena& arena, const attnc_tensor& like, int64_t rows) {
    const auto take = [&](int64_t columns) {
      return attnc_bhsd(arena.take<float>(rows, columns), ATTNC_F32, like.shape[kBatch],
                        like.shape[kHead], like.shape[kRow], columns);
    };
    const attnc_tensor out = take(like.shape[kColumn]);
    part = part_of(out, take(1));
  }

  MergeArgs::Part part{};
};

}  // namespace

void merge(const Device& device, const attnc_merge_args& args) {
  check_merge(args);
  require_type(device.library(), args.out.dtype);
  if (is_empty(args.out)) return;
  const auto [batch, heads, length, width] = args.out.shape;
  if (batch * heads > 2 * kMaxExtent / length)
    unsupported("on CUDA a merge has at most {} rows in all; divide it", 2 * kMaxExtent);
  for (int64_t p = 0; p < args.parts; ++p) {
    require_on_device(args.outs[p], "one of outs", args.stream);
    require_on_device(args.lses[p], "one of lses", args.stream);
  }
  require_on_device(args.out, "out", args.stream);
  require_on_device(args.lse, "lse", args.stream);

  const Function kernel = device.load(device.kernels().merge_results);
  const int64_t rows = batch * heads * length;
  const auto run = [&](void* workspace) {
    Arena arena(workspace);
    const Carry carry(arena, args.out, rows);
    for (int64_t p = 0; p < args.parts;) {
      MergeArgs some = {.limit = largest_finite(args.out.dtype),
                        .heads = i32(heads),
                        .rows = i32(length),
                        .columns = i32(width),
                        .all_rows = i32(rows)};
      int slot = 0;
      if (p > 0) some.parts.at(slot++) = carry.part;
      for (; slot < MergeArgs::kParts && p < args.parts; ++p)
        some.parts.at(slot++) = part_of(args.outs[p], args.lses[p]);
      some.whole = p < args.parts ? carry.part : part_of(args.out, args.lse);
      kernel.launch({ceil_div(rows, kernel.kernel->rows)}, args.stream, some);
    }
  };
  args.parts <= MergeArgs::kParts
      ? run(nullptr)
      : with_workspace(size_of<Carry>(args.out, rows), args.stream, run);
}

}  // namespace attnc::runtime::cuda
