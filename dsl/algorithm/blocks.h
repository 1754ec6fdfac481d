// Caches of integers: how q8_0 and q4_0 are made and read, and attention's two products on the
// stored integers themselves.
//
// `b` is a block of a row, `i` a query row and `j` a key. An i8 cache is read as blocks that have
// no scale, since its rows' scales are Attention's.
#pragma once

#include "dsl/algorithm/arithmetic.h"
#include "dsl/scalar/storage.h"

namespace attnc::dsl {

/// How many codes share a byte. Byte y of a q4_0 block has component y, and above it y + 16.
constexpr int codes_per_byte(DType type) { return type == DType::q4_0 ? 2 : 1; }

/// How many bytes a block's codes take.
constexpr int code_bytes(DType type) { return abi::kBlock / codes_per_byte(type); }

/// (x, row) in f32, from `codes(byte, row)` and the f16 `scales(b, row)`.
Func dequantised(DType type, const Func& codes, const Func& scales);

/// Rounds `values(x, row)` to the bytes that ggml's reference does. A block with NaN gets a scale
/// of NaN.
struct Quantised {
  Quantised(DType type, const Func& values);

  Reduction peak;         ///< (b, row): the bits of the largest magnitude
  Reduction first_peak;   ///< (b, row): of q4_0, which takes the sign of the first that has it
  Func step{"step"};      ///< (b, row): the scale, before it is rounded
  Func scales{"scales"};  ///< (b, row)
  Func codes{"codes"};    ///< (byte, b, row)
};

/// (x, i, b) of `query(x, i)`.
Func by_block(const Func& query);

/// Q K^T, from the keys' `codes(word, j)` and `scales(j, b)`.
///
/// Each *part* of the queries, which is one block of one row, is rounded with a step of its own.
/// `parts(x, b * rows + i)` is what `by_block` gives. The keys are the left words.
struct IntegerScores {
  IntegerScores(DType type, Arithmetic arithmetic, int zero_point, const Expr& blocks,
                const Expr& rows, const Func& parts, const Func& codes, const Func& scales);

  Operand queries;              ///< (x, part)
  Reduction query_sum;          ///< (part)
  Func offsets{"offsets"};      ///< (part): cancels the keys' zero point
  Func key_words{"key_words"};  ///< (word, b, j)
  Reduction dot;                ///< (j, i, b), over a word's halves, the words and a byte's codes
  Reduction total;              ///< (j, i), over the blocks
};

/// P V, from the values' `codes(byte, j)` and `scales(j, b)`.
///
/// A sum over keys cannot take a scale for each, so each block has weights of its own, which
/// include its scales. They take 16 bits in every arithmetic, so one step can serve a whole row.
struct IntegerSum {
  IntegerSum(DType type, const Expr& blocks, const Expr& keys, const Func& weights,
             const Func& codes, const Func& scales);

  Reduction widest;           ///< (j)
  Func ranges{"ranges"};      ///< (j): the largest magnitude of a key's scales
  Operand bounds;             ///< (j, i): weights times ranges, whose step is the row's
  Func elements{"elements"};  ///< (j, b, i)
  Func words{"words"};        ///< (pair of keys, b, i)
  Reduction weight_sum;       ///< (i, b)
  Func offsets{"offsets"};    ///< (i, b): cancels q4_0's zero point
  Reduction dot;              ///< (byte, code in it, b, i), over pairs of keys
  Func totals{"totals"};      ///< (byte, code in it, b, i)
};

}  // namespace attnc::dsl
