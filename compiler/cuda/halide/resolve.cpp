// The kernel that validates lengths, offsets and pages, which the host cannot read without waiting
// for the GPU. Each block checks one sequence and writes its abi::cuda::Sequence. Whatever the
// caller's lists hold, the later kernels then stay inside their tensors.
#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {
namespace {

using abi::cuda::Sequence;
using Halide::cast;

constexpr int kResolveThreads = 128;
constexpr int kMaxOffset = 1'000'000'000;

#define ARG(member) ATTNC_ATTEND(b.values(), member)

/// A list of int32 that may be absent.
struct List {
  Expr given() const { return address != cast<uint64_t>(0); }
  Expr at(const Expr& n, const Expr& wanted = dsl::always()) const {
    return load(Halide::Int(32), advance(address, n, 4), given() && wanted);
  }

  Expr address;
};

/// Whether `holds(n, wanted)` is true for any n below `count`. All threads share the search.
Expr any_of(BlockBuilder& b, const Expr& count,
            const std::function<Expr(const Expr&, const Expr&)>& holds) {
  const Memory found = b.shared(kResolveThreads, Halide::Int(32));
  const Memory total = b.shared(kResolveThreads, Halide::Int(32));
  const Halide::RDom turn(0, (count + kResolveThreads - 1) / kResolveThreads);
  b.fill(found, {kResolveThreads}, [&](const Expr& thread) {
    const Expr n = (turn * kResolveThreads) + thread;
    return sum(select(n < count && holds(n, n < count), 1, 0));
  });
  b.barrier();
  const Halide::RDom all(0, kResolveThreads);
  b.fill(total, {kResolveThreads}, [&](const Expr&) { return sum(found.read(all)); });
  b.barrier();
  return BlockBuilder::at(total, 0) > 0;
}

/// One bad entry makes every sequence's position uncertain, so each block checks the whole list.
Expr is_broken(BlockBuilder& b, const List& starts, const Expr& rows) {
  return any_of(b, select(starts.given(), ARG(batch), 0), [&](const Expr& n, const Expr& wanted) {
    const Expr begin = starts.at(n, wanted);
    const Expr end = starts.at(n + 1, wanted);
    const Expr gap = (n == 0 && begin != 0) || (n == ARG(batch) - 1 && end != rows);
    return begin < 0 || end < begin || end > rows || (gap && ARG(covers_all) != 0);
  });
}

/// Subtracts unsigned, because unchecked entries may overflow.
Expr length_at(const List& starts, const Expr& n) {
  return cast<int32_t>(cast<uint32_t>(starts.at(n + 1)) - cast<uint32_t>(starts.at(n)));
}

}  // namespace

Compiled resolve(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::AttendArgs), kResolveThreads);
  const auto bind = [&](const Expr& value) { return b.values().bind(value); };
  const Expr index = b.values().block_x();
  const List q_starts{ARG(q_starts)};
  const List kv_starts{ARG(kv_starts)};
  const List kv_lengths{ARG(kv_lengths)};
  const List q_offsets{ARG(q_offsets)};
  const List pages{ARG(page_table)};

  const Expr capacity =
      bind(select(kv_starts.given(), length_at(kv_starts, index), ARG(kv_length)));
  const Expr keys = bind(select(kv_lengths.given(), kv_lengths.at(index), capacity));
  const Expr fits = bind(keys >= 0 && keys <= capacity);
  const Expr used =
      bind(select(pages.given() && fits, ((keys - 1) >> cast<uint32_t>(ARG(page_shift))) + 1, 0));
  const List own_pages{
      bind(advance(pages.address, index, cast<int64_t>(ARG(pages_per_sequence)) * 4))};
  const Expr bad_page = any_of(b, used, [&](const Expr& n, const Expr& wanted) {
    return own_pages.at(n, wanted) < 0 || own_pages.at(n, wanted) >= ARG(pages);
  });
  const Expr bad_keys = is_broken(b, kv_starts, ARG(kv_length));
  const Expr bad_queries = is_broken(b, q_starts, ARG(q_length));

  // If the queries' starts are broken, the first sequence takes every row, to fill it with NaN.
  const auto start = [&](const Expr& n) {
    return select(bad_queries, select(n == 0, 0, ARG(q_length)), q_starts.at(n));
  };
  const auto first_tile = [&](const Expr& n) {
    return quotient(start(n) * ARG(group), ARG(tile_rows)) + n;
  };
  const Expr q_length = select(q_starts.given(), start(index + 1) - start(index), ARG(q_length));
  const Expr offset = q_offsets.at(index);
  const Expr sound = fits && !bad_page && !bad_keys && !bad_queries && offset >= -kMaxOffset &&
                     offset <= kMaxOffset;

  b.share(1, [&](const Expr&) {
    const auto set = [&](size_t field, const Expr& value) {
      b.store(advance(ARG(sequences), index, int{sizeof(Sequence)}) + static_cast<int>(field),
              value);
    };
    const auto if_sound = [&](const Expr& value) { return select(sound, value, 0); };
    set(offsetof(Sequence, q_start), start(index));
    set(offsetof(Sequence, q_length), q_length);
    set(offsetof(Sequence, kv_start), if_sound(kv_starts.at(index)));
    set(offsetof(Sequence, first_tile), first_tile(index));
    const Expr masked = q_length <= ARG(mask_rows) && keys <= ARG(mask_columns);
    set(offsetof(Sequence, kv_length), if_sound(select(masked, keys, 0)));
    set(offsetof(Sequence, sound), if_sound(cast<int32_t>(masked)));
    set(offsetof(Sequence, q_offset),
        if_sound(select(q_offsets.given(), offset, ARG(has_q_offset) != 0, ARG(q_offset),
                        if_sound(keys) - q_length)));
  });
  b.when(q_starts.given(), [&] {
    const Expr begin = select(index == 0, 0, first_tile(index));
    const Expr end = select(index == ARG(batch) - 1, ARG(tiles), first_tile(index + 1));
    b.share(end - begin,
            [&](const Expr& n) { b.store(advance(ARG(owners), begin + n, 4), index); });
  });
  return b.finish(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
