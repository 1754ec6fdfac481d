// The layer's product on tensor cores, for an input and weights of one 16-bit type.
#include "compiler/cuda/mlir/tile_builder.h"

namespace attnc::compiler::cuda {

#define ARG(member) ATTNC_FIELD(values, ProjectArgs, member)

Compiled tile_projection(const Symbol& symbol, dsl::DType type, const ProductSchedule& s,
                         bool keep_stages) {
  using Tile = TileBuilder::Tile;
  using Tiles = TileBuilder::Tiles;
  const Halide::Type half = half_type(type);
  Values values(sizeof(abi::cuda::ProjectArgs));
  const Expr first_row = values.bind(values.block_x() * s.rows);
  // A store takes whole rows of a tile, so the last block overlaps the one before it.
  const Expr first_column = values.bind(min(values.block_y() * s.columns, ARG(width) - s.columns));
  const Expr first_depth = values.local();
  TileBuilder t(symbol, values, s.warps, first_row < ARG(rows), 0);
  const Expr row = min(first_row + t.i, ARG(rows) - 1);
  const Expr has_row = first_row + t.i < ARG(rows);
  const auto weight_row = [&](const Expr& x) {
    return look_up(ARG(weight_rows), first_column + x, ARG(weight));
  };

  Tile sum = t.fill(s.rows, s.columns, 0.0f);
  sum = t.loop(first_depth, 0, ARG(depth), s.depth, s.stages, {sum}, [&](const Tiles& prior) {
    const Expr column = look_up(ARG(weight_columns), first_depth, ARG(weight));
    const Tile input =
        t.load(s.rows, s.depth, half,
               advance(advance(ARG(input), row, ARG(input_row)), first_depth, 2), has_row);
    const Tile weight = t.load(
        s.columns, s.depth, half,
        advance(advance(ARG(weight), weight_row(t.i), ARG(weight_row)), column, 2), dsl::always());
    return Tiles{t.dot(input, weight, prior[0], true)};
  })[0];
  for (const dsl::DType each : kFloats) {
    const Expr address = advance(ARG(bias), weight_row(t.j), ARG(bias_column));
    sum = t.change(is_set(ARG(bias)) && ARG(bias_type) == static_cast<int>(each), sum, [&] {
      return t.map({sum}, t.x + load_widened(ARG(bias_type), std::array{each}, address));
    });
  }
  for (const Halide::Type stored : {Halide::Float(32), half}) {
    const Expr address =
        advance(advance(ARG(output), row, ARG(output_row)), first_column, stored.bytes());
    t.when(size_of(ARG(output_type)) == stored.bytes(), {}, [&]() -> Tiles {
      t.store(t.map({sum}, Halide::cast(stored, t.x)), address, has_row);
      return {};
    });
  }
  return t.finish(s.rows, s.columns, keep_stages);
}

#undef ARG

}  // namespace attnc::compiler::cuda
