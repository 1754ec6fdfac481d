// Converts a layer's activations to the words that a projection reads, and back from its f32 sums.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/base/matrix.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

class Activations {
 public:
  /// A row for each token, `stride` elements apart.
  struct Stored {
    const void* data;
    attnc_dtype type;
    int64_t stride, width;
  };

  /// Has room to convert `tokens` rows of up to `widest`.
  Activations(Arena& arena, const Backend& backend, const Executor& executor, int64_t tokens,
              int64_t widest);

  int64_t tokens() const { return tokens_; }

  /// The result is valid until the next call. f32 rows are their own words in f32.
  RowView<const float> as_words(const Stored& input, Arithmetic arithmetic) const;

  void narrow(RowView<float> sums, const Stored& output) const;

 private:
  /// Calls `visit(tokens, table)` on the executor's threads, with a table padded to one vector.
  template <class Visit>
  void for_each_group(const Stored& stored, Visit visit) const;

  const Backend& backend_;
  const Executor& executor_;
  int64_t tokens_;
  float* words_;
};

}  // namespace attnc::runtime
