// Converts a layer's activations to the words that a projection reads, and back from its f32 sums.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/base/matrix.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/projection/rounding.h"

namespace attnc::runtime {

class Activations {
 public:
  /// A row for each token, `stride` elements apart.
  struct Stored {
    const void* data;
    attnc_dtype type;
    int64_t stride, width;
  };

  /// A row of words for each token. In integers, each block of depth has a row of `steps` too, with
  /// one for each token.
  struct Words {
    RowView<const float> rows;
    RowView<const float> steps = {};
  };

  /// Has room to convert `tokens` rows of up to `widest`.
  Activations(Arena& arena, const Backend& backend, const Executor& executor, int64_t tokens,
              int64_t widest);

  int64_t tokens() const { return tokens_; }

  /// The result is valid until the next call. f32 rows are their own words in f32.
  Words as_words(const Stored& input, const Rounding& rounding) const;

  void narrow(RowView<float> sums, const Stored& output) const;

 private:
  /// Calls `visit(tokens, table)` on the executor's threads.
  template <class Visit>
  void for_each_group(const Stored& stored, Visit visit) const;

  const Backend& backend_;
  const Executor& executor_;
  int64_t tokens_;
  float* words_;
  RowView<float> steps_;
};

}  // namespace attnc::runtime
