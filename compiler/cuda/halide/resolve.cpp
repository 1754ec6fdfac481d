// The kernel that validates lengths, offsets and pages, which the host cannot read without waiting
// for the GPU. Each block checks one sequence and writes its abi::cuda::Sequence. Whatever the
// caller's lists hold, the later kernels then stay inside their tensors.
#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/lists.h"

namespace attnc::compiler::cuda {
namespace {

using abi::cuda::Sequence;
using Halide::cast;

constexpr int kResolveThreads = 128;
constexpr int kMaxOffset = 1'000'000'000;

#define ARG(member) ATTNC_ATTEND(b.values(), member)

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

  const Expr capacity = bind(select(kv_starts.given(), kv_starts.length_at(index), ARG(kv_length)));
  const Expr keys = bind(select(kv_lengths.given(), kv_lengths.at(index), capacity));
  const Expr fits = bind(keys >= 0 && keys <= capacity);
  const Expr used =
      bind(select(pages.given() && fits, ((keys - 1) >> cast<uint32_t>(ARG(page_shift))) + 1, 0));
  const List own_pages{
      bind(advance(pages.address, index, cast<int64_t>(ARG(pages_per_sequence)) * 4))};
  const Expr bad_page = b.any_of(used, [&](const Expr& n, const Expr& wanted) {
    return own_pages.at(n, wanted) < 0 || own_pages.at(n, wanted) >= ARG(pages);
  });
  const Expr covers_all = ARG(covers_all) != 0;
  const Expr bad_keys = kv_starts.is_broken(b, ARG(batch), ARG(kv_length), covers_all);
  const Expr bad_queries = q_starts.is_broken(b, ARG(batch), ARG(q_length), covers_all);

  const auto start = [&](const Expr& n) {
    return q_starts.start_at(n, bad_queries, ARG(q_length));
  };
  const auto first_tile = [&](const Expr& n) {
    return quotient(start(n) * ARG(group), ARG(tile_rows)) + n;
  };
  const auto first_key_tile = [&](const Expr& n) {
    return quotient(kv_starts.start_at(n, bad_keys, ARG(kv_length)), ARG(tile_keys)) + n;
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
    set(offsetof(Sequence, first_key_tile), first_key_tile(index));
    const Expr masked = q_length <= ARG(mask_rows) && keys <= ARG(mask_columns);
    set(offsetof(Sequence, kv_length), if_sound(select(masked, keys, 0)));
    set(offsetof(Sequence, sound), if_sound(cast<int32_t>(masked)));
    set(offsetof(Sequence, q_offset),
        if_sound(select(q_offsets.given(), offset, ARG(has_q_offset) != 0, ARG(q_offset),
                        if_sound(keys) - q_length)));
  });
  const auto claim = [&](const Expr& owners, const Expr& tiles, const auto& first) {
    b.when(is_set(owners), [&] {
      const Expr begin = select(index == 0, 0, first(index));
      const Expr end = select(index == ARG(batch) - 1, tiles, first(index + 1));
      b.share(end - begin, [&](const Expr& n) { b.store(advance(owners, begin + n, 4), index); });
    });
  };
  claim(ARG(owners), ARG(tiles), first_tile);
  claim(ARG(key_owners), ARG(key_tiles), first_key_tile);
  return b.finish(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
