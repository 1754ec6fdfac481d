// The tile dialect: what a block of threads computes, in whole tiles.

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::attnc::tile";
  let description = [{
    A tile is a tensor of two dimensions that belongs to a whole block. Its encoding, once it has
    one, says where it lives. The enclosing function has the attribute `tile.warps`.
  }];
  let useDefaultAttributePrinterParser = 1;
}

// ---- Layouts ------------------------------------------------------------------------------------

class Tile_Layout<string name, string keyword> : AttrDef<Tile_Dialect, name> {
  let mnemonic = keyword;
  let assemblyFormat = "`<` struct(params) `>`";
}

def Tile_MmaLayout : Tile_Layout<"Mma", "mma"> {
  let summary = "In registers, as the accumulators of `mma.sync`";
  let description = [{
    The rows are divided equally among the warps. Lane `l` holds every eighth row of its warp,
    starting at `l / 4`. In each group of eight columns it holds the two that start at
    `2 * (l % 4)`. If a tile has one column, all four lanes of a row hold the element.
  }];
  let parameters = (ins "int":$warps);
}

def Tile_SharedLayout : Tile_Layout<"Shared", "shared"> {
  let summary = "In shared memory, row by row";
  let description = [{
    Chunk `c`, of 16 bytes, of row `r` is stored as chunk `c ^ (r / period % phases)`. With
    `panels`, each group of `phases` chunks is stored for all rows before the next group is.
  }];
  let parameters = (ins "int":$period, "int":$phases, DefaultValuedParameter<"bool", "false">:$panels);
}

// ---- Computing ----------------------------------------------------------------------------------

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

def Tile : 2DTensorOf<[F16, BF16, F32]>;
def HalfTile : 2DTensorOf<[F16, BF16]>;
def HalfTiles : 3DTensorOf<[F16, BF16]>;
def SumTile : 2DTensorOf<[F32]>;

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator]> {
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Tile_LoadOp : Tile_Op<"load"> {
  let summary = "Reads rows from global memory";
  let description = [{
    The region maps a row's number to its address, a multiple of 16, and to whether the row exists.
    A row that does not exist reads as zeros.

    A box names the same rows for TMA. It is a tensor map, whether the box may be used, and the
    first row's coordinates on the map's outer axes.
  }];
  let arguments = (ins Variadic<AnyType>:$box);
  let results = (outs HalfTile:$result);
  let regions = (region SizedRegion<1>:$rows);
  let assemblyFormat = "(`box` `(` $box^ `:` type($box) `)`)? $rows attr-dict `:` type($result)";
  let hasRegionVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store"> {
  let summary = "Writes the rows that exist to global memory";
  let description = "The region is as for `tile.load`, but two elements' alignment is enough.";
  let arguments = (ins Tile:$value);
  let regions = (region SizedRegion<1>:$rows);
  let assemblyFormat = "$value $rows attr-dict `:` type($value)";
  let hasRegionVerifier = 1;
}

def Tile_DotOp : Tile_Op<"dot", [AllTypesMatch<["sum", "result"]>]> {
  let summary = "sum + left * right, or with `transposed`, sum + left * right^T";
  let description = "An `async` product only starts, and `tile.await` must take its result.";
  let arguments = (ins HalfTile:$left, HalfTile:$right, SumTile:$sum, UnitAttr:$transposed,
                       UnitAttr:$async);
  let results = (outs SumTile:$result);
  let assemblyFormat = [{
    (`async` $async^)? $left `,` (`transposed` $transposed^)? $right `,` $sum attr-dict
    `:` type($left) `,` type($right) `,` type($sum)
  }];
  let hasVerifier = 1;
}

def Tile_MapOp : Tile_Op<"map", [RecursiveMemoryEffects]> {
  let summary = "Computes each element alone";
  let description = [{
    The region takes the row, the column, and that element of each operand. An operand of one column
    is broadcast. With `panel`, only that run of 64 columns is computed, and the rest are the first
    operand's.
  }];
  let arguments = (ins Variadic<Tile>:$inputs, OptionalAttr<I32Attr>:$panel);
  let results = (outs Tile:$result);
  let regions = (region SizedRegion<1>:$element);
  let assemblyFormat = "$inputs $element attr-dict `:` functional-type($inputs, $result)";
  let hasRegionVerifier = 1;
}

def Tile_ReduceOp : Tile_Op<"reduce", [RecursiveMemoryEffects]> {
  let summary = "Folds each row into one column";
  let description = "The region joins two elements. It is applied in no particular order.";
  let arguments = (ins SumTile:$input);
  let results = (outs SumTile:$result);
  let regions = (region SizedRegion<1>:$join);
  let assemblyFormat = "$input $join attr-dict `:` functional-type($input, $result)";
  let hasRegionVerifier = 1;
}

// ---- Shared memory, which takes the place of `tile.load` ----------------------------------------

def Tile_AllocOp : Tile_Op<"alloc"> {
  let summary = "Room in shared memory for several tiles, for as long as the block runs";
  let results = (outs HalfTiles:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Tile_SlotOp : Tile_Op<"slot", [Pure]> {
  let summary = "One of the tiles of an allocation";
  let arguments = (ins HalfTiles:$buffer, I32:$index);
  let results = (outs HalfTile:$result);
  let assemblyFormat = "$buffer `[` $index `]` attr-dict `:` type($buffer) `->` type($result)";
}

def Tile_CopyOp : Tile_Op<"copy"> {
  let summary = "Starts to copy rows from global memory into a slot";
  let description = "The region is as for `tile.load`.";
  let arguments = (ins HalfTile:$slot);
  let regions = (region SizedRegion<1>:$rows);
  let assemblyFormat = "$slot $rows attr-dict `:` type($slot)";
  let hasRegionVerifier = 1;
}

def Tile_CommitOp : Tile_Op<"commit"> {
  let summary = "Makes a group of the copies since the last commit";
  let assemblyFormat = "attr-dict";
}

def Tile_WaitOp : Tile_Op<"wait"> {
  let summary = "Waits for this thread's part of all but the last `pending` groups";
  let arguments = (ins I32Attr:$pending);
  let assemblyFormat = "$pending attr-dict";
}

def Tile_BarrierOp : Tile_Op<"barrier"> {
  let summary = "Waits for every thread of the block that holds tiles";
  let assemblyFormat = "attr-dict";
}

// ---- Warps with different roles -----------------------------------------------------------------

def Tile_SpecializeOp : Tile_Op<"specialize"> {
  let summary = "Runs one region on an added warp, and the other on those that hold the tiles";
  let regions = (region SizedRegion<1>:$producer, SizedRegion<1>:$consumers);
  let assemblyFormat = "`producer` $producer `consumers` $consumers attr-dict";
}

def Tile_RingOp : Tile_Op<"ring"> {
  let summary = "A queue of tiles in shared memory, from the producer to the consumers";
  let results = (outs HalfTiles:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Tile_FillOp : Tile_Op<"fill"> {
  let summary = "Waits for room in a ring, and starts to copy a tile there";
  let description = "The box and the region are as for `tile.load`.";
  let arguments = (ins HalfTiles:$ring, Variadic<AnyType>:$box);
  let regions = (region SizedRegion<1>:$rows);
  let assemblyFormat = "$ring `box` `(` $box `:` type($box) `)` $rows attr-dict `:` type($ring)";
  let hasRegionVerifier = 1;
}

def Tile_AcquireOp : Tile_Op<"acquire"> {
  let summary = "Waits for the oldest tile of a ring that has not been released";
  let arguments = (ins HalfTiles:$ring);
  let results = (outs HalfTile:$result);
  let assemblyFormat = "$ring attr-dict `:` type($ring) `->` type($result)";
}

def Tile_ReleaseOp : Tile_Op<"release"> {
  let summary = "Gives that tile's room back to the producer";
  let arguments = (ins HalfTiles:$ring);
  let assemblyFormat = "$ring attr-dict `:` type($ring)";
}

def Tile_AwaitOp : Tile_Op<"await", [AllTypesMatch<["product", "result"]>]> {
  let summary = "Waits for a product, while the `pending` that started after it go on";
  let arguments = (ins SumTile:$product, I32Attr:$pending);
  let results = (outs SumTile:$result);
  let assemblyFormat = "$product `pending` $pending attr-dict `:` type($product)";
}

def Tile_TakeTurnOp : Tile_Op<"take_turn"> {
  let summary = "Waits until the warp group before this one has passed its turn";
  let assemblyFormat = "attr-dict";
}

def Tile_PassTurnOp : Tile_Op<"pass_turn"> {
  let summary = "Lets the next warp group take its turn";
  let assemblyFormat = "attr-dict";
}
