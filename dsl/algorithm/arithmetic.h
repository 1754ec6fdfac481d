// The arithmetic of a product: how real matrices become its operands, and how those multiply.
#pragma once

#include "dsl/scalar/math.h"
#include "runtime/abi/arithmetic.h"

namespace attnc::dsl {

using abi::Arithmetic;

/// A Func whose one update accumulates over `r`.
struct Reduction {
  Func total;
  RDom r;
};

/// A matrix product, whose terms are words of `left` times words of `right`.
struct Product : Reduction {
  Func left, right;
};

/// The type of a word of operands, and that of the bits of one element in it.
Halide::Type word_type(Arithmetic arithmetic);
Halide::Type element_type(Arithmetic arithmetic);

/// The sum of the products of two words' elements, in f32 or i32.
///
/// A target may centre the range of a left word's elements on a *zero point* other than 0.
Expr dot_of_words(Arithmetic arithmetic, const Expr& left, const Expr& right);

/// The bits of a float's magnitude. As integers, they put NaN above all.
Expr magnitude_bits(const Expr& value);

/// Beside an attention sink, all of a block's other weights may be under half a step, and rounding
/// to the nearest would lose their sum. So each key rounds up from a threshold of its own, and the
/// thresholds of any run of keys are spread evenly. This is a key's, in 256ths of a step.
Expr dither_of(const Expr& key);

/// A matrix `values(x, row)` in an arithmetic. A value is its element times its row's step.
///
/// Every row has a step of its own, so no row, however large, costs another any accuracy.
struct Operand {
  /// How values are rounded. Only `of_weights` concerns bf16 too.
  struct Grid {
    Expr width = 1;       ///< Of the rows.
    Expr levels = 1.0f;   ///< The element that a row's largest magnitude becomes.
    Expr zero_point = 0;  ///< Added to every element.
    float gain = 1;       ///< Undoes a factor that `values` was given.

    /// Weights are never near the largest float and seldom ties, which makes bf16's rounding
    /// cheaper. As integers they are never negative, and are dithered.
    bool of_weights = false;

    /// If this is set, a row takes fewer levels where its elements would have a greater L2 norm.
    float longest = 0;
  };

  Operand() = default;
  Operand(Arithmetic arithmetic, const Func& values) : Operand(arithmetic, values, Grid()) {}
  Operand(Arithmetic arithmetic, const Func& values, const Grid& grid);

  Func values;
  Reduction peak;     ///< (row): the bits of the largest magnitude, which put NaN above all
  Func range;         ///< (row): that magnitude, unless its step would be denormal
  Reduction squares;  ///< (row): of the elements that all the levels would give, if that matters
  Func levels;        ///< (row): the element that `range` becomes
  Func step;          ///< (row): 1 in a floating arithmetic
  Func inverse;       ///< (row): takes a value to its element
  Func elements;      ///< (x, row)
  Func along;         ///< (word, row): words of neighbours in a row
  Func across;        ///< (x, word): words of the same component of neighbouring rows
};

/// The operands of Q K^T. The rows have `width` components, of which any padding is zeros. i8
/// first rotates each `group` of them, which is a power of two.
Operand score_operand(Arithmetic arithmetic, const Func& rows, const Expr& width,
                      const Expr& zero_point = 0, int group = 1);

/// The operands of one block of a projection's depth. The rows have `width` components, which is
/// whole groups.
Operand projection_operand(Arithmetic arithmetic, const Func& rows, const Expr& width,
                           const Expr& zero_point = 0);

/// What each key's dot products start from, which cancels the queries' zero point.
struct KeyOffsets {
  KeyOffsets(const Func& key_words, const Expr& depth, int zero_point);

  Reduction sum;               ///< (j)
  Func result{"key_offsets"};  ///< (j)
};

/// The operands of P V. A sum runs over keys, so each value row's range is moved into its weight,
/// and the rest of its step, `value_unit`, is the same for all.
Operand value_operand(Arithmetic arithmetic, const Func& rows, const Expr& width);
Operand weight_operand(Arithmetic arithmetic, const Func& weights, const Expr& keys,
                       int zero_point);
float value_unit(Arithmetic arithmetic);

/// The degree of the cheapest exponential whose error is lost in the arithmetic's own.
int exp_degree(Arithmetic arithmetic);

}  // namespace attnc::dsl
