// The kernel that finds which tiles a dense mask hides, and which it leaves as they are. Its blocks
// have the rows of those that will use the result.
#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {

#define ARG(member) ATTNC_ATTEND(b.values(), member)

Compiled scan_mask(const Symbol& symbol) {
  using abi::cuda::MaskTile;
  constexpr int kThreads = 256;
  BlockBuilder b(sizeof(abi::cuda::AttendArgs), kThreads);
  const Work work(b.values(), ARG(tile_rows), ARG(tile_keys));
  const auto [first, begin, end] = work.walk();
  const Expr rows_differ = is_set(work.mask.row) || is_set(work.mask.head);
  const Halide::RDom i(0, select(rows_differ, work.row_count(), 1));
  const Memory flags = b.shared(kThreads, Halide::Int(32));

  b.when(work.is_active(), [&] {
    b.share((end - begin + ARG(tile_keys) - 1) / ARG(tile_keys), [&](const Expr& n) {
      b.store(work.mask_tile_address(begin + (n * ARG(tile_keys))), Halide::cast<uint16_t>(0));
    });
    b.barrier();
    // A thread takes one key. It counts the rows that see it, and above those the ones it changes.
    constexpr int kChanged = 1 << 16;
    b.loop(first, begin, end, kThreads, [&] {
      b.fill(flags, {kThreads}, [&](const Expr& j) {
        const Expr bits = Halide::reinterpret<uint32_t>(work.bias(i, first + j, kMaskTypes));
        return sum(select(bits != Expr(uint32_t{0xFF800000}), 1, 0) +
                   select(bits << 1 != 0, kChanged, 0));
      });
      b.share(min(end - first, kThreads), [&](const Expr& j) {
        const auto raise = [&](size_t flag, const Expr& count) {
          b.when(count > 0, [&] {
            b.store(work.mask_tile_address(first + j) + static_cast<int>(flag),
                    Halide::cast<uint8_t>(1));
          });
        };
        raise(offsetof(MaskTile, is_visible), BlockBuilder::at(flags, j) % kChanged);
        raise(offsetof(MaskTile, is_biased), BlockBuilder::at(flags, j) / kChanged);
      });
    });
  });
  return b.finish(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
