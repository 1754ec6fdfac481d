// A padded batch, whose real tokens are gathered so that each product runs on those alone.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/call/layer/layer_shape.h"
#include "runtime/cpu/cache/growing_cache.h"
#include "runtime/threads/executor.h"

namespace attnc::runtime {

/// Rows of x or of the context. With padding they are all of the caller's rows, or if they have
/// `starts`, only the real ones.
struct Tokens : NewTokens {
  const int32_t* padding = nullptr;
  int64_t padded_length = 0;

  int64_t before(int64_t b) const { return padding ? padding[2 * b] : 0; }
  int64_t after(int64_t b) const { return padding ? padding[(2 * b) + 1] : 0; }
  /// Returns a row's distance from the first real token of its sequence.
  int64_t place(int64_t b, int64_t row) const {
    return row - of(b).begin - (starts ? 0 : before(b));
  }
  /// Returns the caller's row that a row was gathered from.
  int64_t origin(int64_t b, int64_t row) const {
    return padding ? (b * padded_length) + before(b) + place(b, row) : row;
  }
};

/// A call without padding passes through it unchanged.
class Padding {
 public:
  /// An arena that only measures leaves the padding unread, and makes room for every token.
  Padding(Arena& arena, const LayerShape& shape, const attnc_layer_args& given);

  /// The call that remains. With skip_padding it is a ragged one, on the gathered rows.
  const attnc_layer_args& args() const { return args_; }
  const Tokens& queries() const { return queries_; }
  /// The tokens that keys and values are made from, and their rows.
  const Tokens& sources() const { return sources_; }
  const void* source_rows() const { return rows_ ? rows_ : source_; }

  void gather(const Executor& executor) const;
  /// With skip_padding, this writes the caller's y.
  void scatter(const Executor& executor) const;

 private:
  void count_tokens(int32_t* starts);
  template <class Visit>
  void for_each_sequence(const Executor& executor, Visit visit) const;

  attnc_layer_args args_;
  Tokens queries_, sources_;
  const void* source_;
  void* y_;
  int64_t row_bytes_;
  std::byte* rows_ = nullptr;
};

}  // namespace attnc::runtime
