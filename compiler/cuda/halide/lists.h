// The caller's lists of int32, which only a kernel can check.
#pragma once

#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {

/// A list that may be absent.
struct List {
  Expr given() const { return is_set(address); }
  Expr at(const Expr& n, const Expr& wanted = dsl::always()) const {
    return load(Halide::Int(32), advance(address, n, 4), given() && wanted);
  }

  /// As a list of starts, this gives a sequence's length. It subtracts unsigned, because unchecked
  /// entries may overflow.
  Expr length_at(const Expr& n, const Expr& wanted = dsl::always()) const {
    using Halide::cast;
    return cast<int32_t>(cast<uint32_t>(at(n + 1, wanted)) - cast<uint32_t>(at(n, wanted)));
  }

  /// One bad start makes every sequence's place uncertain, so each block checks the whole list.
  Expr is_broken(BlockBuilder& b, const Expr& batch, const Expr& rows,
                 const Expr& covers_all) const {
    return b.any_of(select(given(), batch, 0), [&](const Expr& n, const Expr& wanted) {
      const Expr begin = at(n, wanted);
      const Expr end = at(n + 1, wanted);
      const Expr gap = (n == 0 && begin != 0) || (n == batch - 1 && end != rows);
      return begin < 0 || end < begin || end > rows || (gap && covers_all);
    });
  }

  /// If the starts are broken, the first sequence takes every row, to fill it with NaN.
  Expr start_at(const Expr& n, const Expr& broken, const Expr& rows,
                const Expr& wanted = dsl::always()) const {
    return select(broken, select(n == 0, 0, rows), at(n, wanted));
  }

  Expr address;
};

}  // namespace attnc::compiler::cuda
