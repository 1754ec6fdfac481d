// The two products of attention for a few query rows, on the integers of a quantised cache.
//
// The loops run over blocks of components, so one kernel serves every head dimension.
#include <algorithm>

#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler::cpu {
namespace {

using abi::DecodeScratch;
using abi::kBlock;
using dsl::DType;
using Halide::MemoryType;
using Halide::RVar;
using Halide::TailStrategy;
using Halide::UInt;
using Halide::Var;

constexpr int kKeyStride = DecodeScratch::kKeyStride;

// Prefetches are paced in units of about one key of one block for one row. Gathering a key's
// scales is worth a few.
constexpr int kWorkOfScales = 3;

/// Copies each block's scale out of its row, so that a vector can take those of several keys.
/// Returns (j, b) in f32.
Func gather_scales(KernelBuilder& k, RowTable rows, const DecodeScratch& scratch, DType type,
                   const Expr& keys, const Expr& blocks) {
  constexpr int kKeysAtOnce = 8;
  const Var j("j");
  const Var b("b");
  const Var key_tile("key_tile");
  Func bits("bits");
  bits(j, b) = k.rows(rows, UInt(16), scales_in(type)).read(b, j);
  bits.split(j, key_tile, j, kKeysAtOnce, TailStrategy::RoundUp).reorder(j, b, key_tile).unroll(j);
  k.compute(bits, k.tile(scratch.scales, {kKeyStride}), {{0, keys}, {0, blocks}});
  // In the loop over blocks, the prefetcher's counters would push the rows' pointers to the stack.
  k.pace("key_tile", kKeysAtOnce * kWorkOfScales);
  const Func scales("scales");
  scales(j, b) = dsl::widen(bits(j, b), DType::f16);
  return scales;
}

Expr total_work(DType cache, const Expr& rows, const Expr& keys, const Expr& blocks) {
  return ((rows * blocks) + (is_blocked(cache) ? kWorkOfScales : 0)) * keys;
}

}  // namespace

// Keys are in the lanes, as in prefill, so no sum crosses them. A few words of each key are
// transposed in registers, before they are unpacked, while they are still small.
void integer_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, DType cache,
                   Arithmetic arithmetic, int streams) {
  const Expr blocks = k.scalar(k.args.dim) / kBlock;
  const ScoreOperands in(k, blocks * kBlock, Arithmetic::f32);
  const Expr keys = in.vectors * k.lanes();
  const DecodeScratch& scratch = k.args.scratch;
  const Memory steps = k.tile(scratch.steps);
  const Memory inverses = k.tile(scratch.inverses);
  k.look_ahead(k.args.ahead, total_work(cache, in.rows, keys, blocks), streams);
  const Func codes = k.rows(k.args.keys.rows, UInt(32), codes_in(cache, 4));
  const Func scales =
      is_blocked(cache) ? gather_scales(k, k.args.keys.rows, scratch, cache, keys, blocks) : Func();
  const Func by_block = dsl::by_block(in.queries);
  const Memory query_parts = k.tile(scratch.tile, {kBlock});
  const auto algorithm = [&] {
    return dsl::IntegerScores(cache, arithmetic, k.target().zero_point(arithmetic), blocks, in.rows,
                              query_parts, codes, scales);
  };

  const Memory offsets = k.tile(scratch.offsets);
  const Memory elements = k.tile(scratch.words, {kBlock}, dsl::element_type(arithmetic));
  k.compute(vectorized(by_block, k.lanes()), k.tile(scratch.tile, {kBlock, kBlock * in.rows}),
            {{0, kBlock}, {0, in.rows}, {0, blocks}});
  for (const Span& parts : cover(in.rows * blocks, 4, {1})) {
    const dsl::IntegerScores s = algorithm();
    find_ranges(k, s.queries, parts.range(), parts.step, steps, inverses);
    k.compute(vectorized(s.queries.step, parts.step), steps, {parts.range()});
    k.compute(vectorized(s.queries.elements, k.lanes(), parts.step), elements,
              {{0, kBlock}, parts.range()});
    k.compute(reduced_by_rows(s.offsets, s.query_sum, parts.step, k.lanes()), offsets,
              {parts.range()});
  }

  const Memory words = k.tile(scratch.words, {kBlock / per_word(arithmetic)}, UInt(32));
  for (const Span& rows : cover_few_rows(in.rows, largest.rows)) {
    dsl::IntegerScores s = algorithm();
    k.given(s.queries.along, words);
    k.given(s.queries.step, steps);
    k.given(s.offsets, offsets);
    dsl::Attention a({});
    k.given(a.dot.total, s.total.total);
    k.given(a.key_scale, cache == DType::i8 ? k.tile(k.args.keys.scales) : ones());

    const Var key_tile("key_tile");
    const Var row_tile(kRowTile);
    const RVar block(kStride);
    const RVar group("group");
    const RVar word("word");
    const auto in_registers = [&](Halide::Stage stage) { stage.vectorize(a.j).unroll(a.i); };
    a.scores
        .tile(a.j, a.i, key_tile, row_tile, a.j, a.i, k.lanes(), rows.step, TailStrategy::RoundUp)
        .reorder(a.j, a.i, row_tile, key_tile);
    in_registers(a.scores);
    in_registers(s.total.total.compute_at(a.scores, row_tile).store_in(MemoryType::Register));
    in_registers(s.total.total.update().reorder(a.j, a.i, s.total.r).rename(s.total.r.x, block));
    in_registers(s.dot.total.compute_at(s.total.total, block).store_in(MemoryType::Register));
    const int words_at_once = std::min(k.lanes() / 2, dsl::code_bytes(cache) / 4);
    Halide::Stage sum = s.dot.total.update();
    in_registers(sum.split(s.dot.r.y, group, word, words_at_once)
                     .atomic()
                     .reorder(a.j, a.i, s.dot.r.x, s.dot.r.z, word, group)
                     .unroll(s.dot.r.x)
                     .unroll(s.dot.r.z));
    if (k.target().fuses(arithmetic)) sum.unroll(word).unroll(group);
    const std::vector<Var> at = s.key_words.args();
    s.key_words.compute_at(s.dot.total, group)
        .reorder_storage(at[2], at[0], at[1])
        .vectorize(at[0])
        .unroll(at[2]);
    k.compute(a.scores, in.scores, {{0, keys}, rows.range()});
    k.pace(kStride, rows.step * k.lanes());
  }
}

// Components are in the lanes, and each step takes a pair of keys. A tile is two vectors wide: of
// neighbouring bytes, or of the two codes in each byte.
void integer_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, DType cache,
                          int streams) {
  const Expr blocks = k.scalar(k.args.dim) / kBlock;
  const WeightedSumOperands in(k, blocks * kBlock, Arithmetic::f32);
  const Expr keys = vectors_in(in.keys, k.lanes()) * k.lanes();
  const DecodeScratch& scratch = k.args.scratch;
  const Memory steps = k.tile(scratch.steps);
  const Memory inverses = k.tile(scratch.inverses);
  k.look_ahead(k.args.ahead, total_work(cache, in.rows, keys, blocks), streams);
  const Func codes = k.rows(k.args.values.rows, UInt(8), codes_in(cache, 1));
  const Func scales = is_blocked(cache)
                          ? gather_scales(k, k.args.values.rows, scratch, cache, keys, blocks)
                          : Func(k.tile(k.args.values.scales, {0}));
  const auto algorithm = [&] {
    return dsl::IntegerSum(cache, blocks, keys, in.weights, codes, scales);
  };

  const Memory ranges = k.tile(scratch.ranges);
  dsl::IntegerSum first = algorithm();
  const Var j = first.ranges.args()[0];
  first.widest.total.compute_at(vectorized(first.ranges, k.lanes()), j)
      .vectorize(j)
      .update()
      .vectorize(j);
  k.compute(first.ranges, ranges, {{0, keys}});

  const Expr scaled_blocks = is_blocked(cache) ? blocks : 1;
  const int bytes = dsl::code_bytes(cache);
  const int codes_per_byte = dsl::codes_per_byte(cache);
  const auto by_part = [&](int size, Halide::Type type) {
    return k.tile(scratch.words, {size * in.rows, size}, type);
  };
  const Memory elements = by_part(kKeyStride, UInt(16));
  const Memory words = by_part(kKeyStride / 2, UInt(32));
  const Memory offsets = k.tile(scratch.offsets, {in.rows});
  const Memory totals = k.tile(scratch.tile, {bytes, kBlock, blocks * kBlock});
  for (const Span& rows : cover_few_rows(in.rows, largest.rows)) {
    dsl::IntegerSum s = algorithm();
    const Var y = s.totals.args()[0];
    const Var n = s.totals.args()[1];
    const Var b = s.totals.args()[2];
    const Var i = s.totals.args()[3];
    const Var column_tile("column_tile");
    const Var row_tile(kRowTile);
    k.given(s.ranges, ranges);
    find_ranges(k, s.bounds, rows.range(), rows.step, steps, inverses);
    k.compute(vectorized(s.bounds.step, rows.step), steps, {rows.range()});
    s.elements.tile(j, i, column_tile, row_tile, j, i, k.lanes(), rows.step, TailStrategy::RoundUp)
        .reorder(j, i, column_tile, b, row_tile)
        .vectorize(j)
        .unroll(i);
    k.compute(s.elements, elements, {{0, keys}, {0, scaled_blocks}, rows.range()});
    k.given(s.words, words);
    if (cache == DType::q4_0) {
      k.compute(reduced_by_rows(s.offsets, s.weight_sum, rows.step, k.lanes()), offsets,
                {rows.range(), {0, blocks}});
    }

    const auto in_registers = [&](Halide::Stage stage) { stage.vectorize(y).unroll(n).unroll(i); };
    s.totals
        .tile(y, i, column_tile, row_tile, y, i, 2 * k.lanes() / codes_per_byte, rows.step,
              TailStrategy::RoundUp)
        .reorder(y, n, i, column_tile, row_tile, b);
    in_registers(s.totals);
    in_registers(s.dot.total.compute_at(s.totals, column_tile).store_in(MemoryType::Register));
    const RVar pair("pair");
    Halide::Stage sum = s.dot.total.update();
    in_registers(
        sum.reorder(y, n, i, s.dot.r).split(s.dot.r.x, RVar(kStride), pair, k.lanes() / 2));
    if (k.target().fuses(Arithmetic::i16)) sum.unroll(pair);
    k.compute(s.totals, totals, {{0, bytes}, {0, codes_per_byte}, {0, blocks}, rows.range()});
    k.pace(kStride, rows.step * k.lanes() * 2 * k.lanes() / kBlock);
  }

  in.add_totals(k, scratch.tile);
}

}  // namespace attnc::compiler::cpu
