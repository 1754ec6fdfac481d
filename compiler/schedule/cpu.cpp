#include "compiler/schedule/cpu.h"

#include <algorithm>
#include <bit>

namespace attnc::compiler::cpu {
namespace {

// The widest tile with six rows or close: 6 x 4 with 32 registers, 6 x 2 with 16.
RegisterTile general_tile(const CpuTarget& target) {
  const int vectors = target.registers / 8;
  return {fits_registers(target, {6, vectors}) ? 6 : 4, vectors};
}

// A tile whose width divides `vectors` needs no narrower one for the remainder. Among those, the
// one with the most multiply-adds for each load wins. The heights all divide the tile of rows.
RegisterTile tile_for_width(const CpuTarget& target, int vectors, abi::Arithmetic arithmetic) {
  const auto intensity = [](RegisterTile t) {
    return 1.0 * t.rows * t.vectors / (t.rows + t.vectors);
  };
  const RegisterTile general = general_tile(target);
  RegisterTile best = {1, 1};
  for (const int rows : {4, 6, 8, 12}) {
    for (int width = 1; width <= vectors; ++width) {
      const RegisterTile tile = {rows, width};
      if (vectors % width == 0 && fits_registers(target, tile, arithmetic) &&
          intensity(tile) > intensity(best)) {
        best = tile;
      }
    }
  }
  return vectors > general.vectors && intensity(best) < 0.7 * intensity(general) ? general : best;
}

// These are the fastest on a Zen 3, which stands for AVX2, and on a Zen 5, for AVX-512.
int decode_streams(const CpuTarget& target) { return target.lanes < 16 ? 4 : 2; }

}  // namespace

bool fits_registers(const CpuTarget& target, RegisterTile tile, abi::Arithmetic arithmetic) {
  int temporaries = is_integer(arithmetic) ? 2 : 3;
  if (target.fuses(arithmetic)) temporaries = 1;
  return (tile.rows * tile.vectors) + tile.vectors + temporaries <= target.registers;
}

// 16-bit operands leave room in L1 for longer blocks, and then the f32 scores need lower tiles. In
// i8, a longer block is no faster and gives the weights a coarser step. Each item stages all its
// keys again, so items are as tall as L2 allows, and CPUs with AVX-512 have more of that.
PrefillSchedule default_prefill(const CpuTarget& target, dsl::HeadShape head,
                                abi::Arithmetic arithmetic) {
  const bool narrow = arithmetic != abi::Arithmetic::f32;
  const bool long_blocks = per_word(arithmetic) == 2;
  const bool general = head.dim == dsl::HeadShape::kAny;
  const bool small = !general && head.value_dim <= 64;
  return {
      .score = general_tile(target),
      .weighted_sum = general
                          ? general_tile(target)
                          : tile_for_width(target, target.vectors_in(head.value_dim), arithmetic),
      .key_block = long_blocks ? 256 : 128,
      .tile_rows = long_blocks ? 24 : 48,
      .edge_rows = long_blocks || target.lanes < 16 ? 12 : 24,
      .item_rows = (target.lanes < 16 ? 384 : 768) * (narrow && small ? 2 : 1),
      .prefetch = 1,
      .short_keys = narrow ? 24 : 64 + (4 * target.lanes),
      .short_rows = narrow ? 32 : 96,
  };
}

ShortSchedule short_schedule(const CpuTarget& target) {
  const RegisterTile tile = general_tile(target);
  return {.tile = tile,
          .key_block = 96,
          .tile_rows = std::min(abi::kMaxShortRows, 4 * target.lanes),
          .edge_rows = 16,
          .item_rows = 256,
          .prefetch = 1};
}

// Blocks of floats are read fastest at up to 32 KB, which mostly stays in L1, and with AVX-512 at
// up to 64 keys. A quantised or latent cache is bound by arithmetic, and longer blocks spend less
// time between kernels.
DecodeSchedule default_decode(const CpuTarget& target, dsl::HeadShape head, dsl::DType cache) {
  if (head.dim == dsl::HeadShape::kAny) head = {64, 64};
  const unsigned key_bytes = bytes_in(cache, head.dim + head.value_dim);
  const bool is_long = is_quantised(cache) || head.dim > 256;
  const auto fitting = static_cast<int>(std::bit_floor(((is_long ? 144U : 32U) << 10) / key_bytes));
  const int most = is_long || target.lanes < 16 || head.dim < 64 ? abi::kMaxKeyBlock : 64;
  return {
      .score_rows = 4,
      .weighted_sum = {4, std::min(target.registers / 8, target.vectors_in(head.value_dim))},
      .key_block = std::clamp(fitting, 32, most),
      .prefetch = 1,
      .streams = decode_streams(target),
      .max_rows = abi::kFewRows,
  };
}

// Each tile unpacks the integers again, so it is as tall as the registers allow.
DecodeSchedule default_integer_decode(const CpuTarget& target) {
  const int rows = target.registers / 4;
  return {.score_rows = rows,
          .weighted_sum = {rows, 2},
          .key_block = abi::kMaxKeyBlock,
          .prefetch = 1,
          .streams = decode_streams(target),
          .max_rows = abi::kFewRows};
}

// A tile's rows are the depth of two products, so the tiles are taller than prefill's.
BackwardSchedule default_backward(const CpuTarget& target, dsl::HeadShape head,
                                  abi::Arithmetic arithmetic) {
  const PrefillSchedule forward = default_prefill(target, head, arithmetic);
  return {
      .score = forward.score,
      .sum = forward.weighted_sum,
      .key_block = 128,
      .tile_rows = 96,
      .edge_rows = 24,
      .item_rows = 384,
      .prefetch = 1,
  };
}

// L2 holds the block of weights that is in use and the one that is being prefetched. In integers,
// each block of depth costs a step for every row and column, so those blocks are longer.
ProjectionSchedule default_projection(const CpuTarget& target, abi::Arithmetic arithmetic) {
  return {.tile = general_tile(target),
          .row_block = 96,
          .column_block = 128,
          .depth_block = is_integer(arithmetic) ? 1024 : 256 * per_word(arithmetic),
          .prefetch = 1};
}

}  // namespace attnc::compiler::cpu
