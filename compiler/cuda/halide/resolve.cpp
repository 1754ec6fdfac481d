// The kernel that validates lengths, offsets and pages, which the host cannot read without waiting
// for the GPU. Each block checks one sequence and writes its abi::cuda::Sequence. Whatever the
// caller's lists hold, the later kernels then stay inside their tensors. In decode, it also splits
// the keys by their real lengths.
#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/lists.h"

namespace attnc::compiler::cuda {
namespace {

using abi::cuda::Sequence;
using Halide::cast;

constexpr int kResolveThreads = 128;
constexpr int kMaxOffset = 1'000'000'000;

#define ARG(member) ATTNC_ATTEND(b.values(), member)

void set_field(BlockBuilder& b, size_t field, const Expr& value) {
  const Expr sequence = advance(ARG(sequences), b.values().block_x(), int{sizeof(Sequence)});
  b.store(sequence + static_cast<int>(field), value);
}

/// Gives the block's sequence a share of the parts that is in proportion to its work. Every block
/// works out every share, and shares are rounded down, so they neither overlap nor run out.
void share_parts(BlockBuilder& b, const BlockBuilder::Term& q_length_of,
                 const BlockBuilder::Term& kv_length_of, const Expr& first_tile) {
  const Expr index = b.values().block_x();
  const auto wide = [](const Expr& count) { return cast<uint64_t>(cast<uint32_t>(count)); };
  const Expr reach = b.values().bind(
      cast<int32_t>(min(ARG(left) + ARG(right) + ARG(tile_rows), cast<int64_t>(ARG(kv_length)))));
  const auto keys_of = [&](const Expr& n, const Expr& wanted) {
    return max(min(kv_length_of(n, wanted), reach), 0);
  };
  const auto tiles_of = [&](const Expr& n, const Expr& wanted) {
    return quotient((q_length_of(n, wanted) * ARG(group)) + ARG(tile_rows) - 1, ARG(tile_rows));
  };
  const Expr total = b.sum_over(ARG(batch), [&](const Expr& n, const Expr& wanted) {
    return wide(keys_of(n, wanted)) * wide(tiles_of(n, wanted));
  });
  const auto splits_of = [&](const Expr& n, const Expr& wanted) {
    const Expr keys = keys_of(n, wanted);
    const Expr share = min(wide(keys) * wide(ARG(parts)) / total, abi::cuda::kMaxSplits);
    return max(min(cast<int32_t>(share), quotient(keys, abi::cuda::kMinSplitKeys)), 1);
  };
  const auto parts_of = [&](const Expr& n, const Expr& wanted) {
    return select(splits_of(n, wanted) > 1, splits_of(n, wanted) * tiles_of(n, wanted), 0);
  };
  const Expr first = b.sum_over(index, parts_of);
  const Expr splits = b.let(splits_of(index, dsl::always()));
  const Expr own = b.let(parts_of(index, dsl::always()));
  b.share(1, [&](const Expr&) {
    set_field(b, offsetof(Sequence, splits), splits);
    set_field(b, offsetof(Sequence, first_part), first);
  });
  // The last sequence also gives the spare parts to tile 0, whose own parts come before them.
  b.share(select(index == ARG(batch) - 1, ARG(parts) - first, own), [&](const Expr& n) {
    b.store(advance(ARG(part_tiles), first + n, 4),
            select(n < own, first_tile + quotient(n, splits), 0));
  });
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

  const auto capacity_of = [&](const Expr& n, const Expr& wanted) {
    return select(kv_starts.given(), kv_starts.length_at(n, wanted), ARG(kv_length));
  };
  const auto kv_length_of = [&](const Expr& n, const Expr& wanted) {
    return select(kv_lengths.given(), kv_lengths.at(n, wanted), capacity_of(n, wanted));
  };
  const Expr capacity = bind(capacity_of(index, dsl::always()));
  const Expr keys = bind(kv_length_of(index, dsl::always()));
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

  const auto start = [&](const Expr& n, const Expr& wanted = dsl::always()) {
    return q_starts.start_at(n, bad_queries, ARG(q_length), wanted);
  };
  const auto q_length_of = [&](const Expr& n, const Expr& wanted) {
    return select(q_starts.given(), start(n + 1, wanted) - start(n, wanted), ARG(q_length));
  };
  const auto first_tile = [&](const Expr& n) {
    return quotient(start(n) * ARG(group), ARG(tile_rows)) + n;
  };
  const auto first_key_tile = [&](const Expr& n) {
    return quotient(kv_starts.start_at(n, bad_keys, ARG(kv_length)), ARG(tile_keys)) + n;
  };
  const Expr q_length = q_length_of(index, dsl::always());
  const Expr offset = q_offsets.at(index);
  const Expr sound = fits && !bad_page && !bad_keys && !bad_queries && offset >= -kMaxOffset &&
                     offset <= kMaxOffset;

  b.share(1, [&](const Expr&) {
    const auto if_sound = [&](const Expr& value) { return select(sound, value, 0); };
    set_field(b, offsetof(Sequence, q_start), start(index));
    set_field(b, offsetof(Sequence, q_length), q_length);
    set_field(b, offsetof(Sequence, kv_start), if_sound(kv_starts.at(index)));
    set_field(b, offsetof(Sequence, first_tile), first_tile(index));
    set_field(b, offsetof(Sequence, first_key_tile), first_key_tile(index));
    const Expr masked = q_length <= ARG(mask_rows) && keys <= ARG(mask_columns);
    set_field(b, offsetof(Sequence, kv_length), if_sound(select(masked, keys, 0)));
    set_field(b, offsetof(Sequence, sound), if_sound(cast<int32_t>(masked)));
    set_field(b, offsetof(Sequence, q_offset),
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
  b.when(is_set(ARG(part_tiles)), [&] {
    share_parts(
        b, q_length_of, kv_length_of,
        select(q_starts.given(), first_tile(index), index * quotient(ARG(tiles), ARG(batch))));
  });
  return b.finish(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
