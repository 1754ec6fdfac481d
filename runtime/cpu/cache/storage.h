// The memory of a cache: keys and values of one type, in slots of equally many tokens.
#pragma once

#include <attnc/attnc.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/cpu/cache/converter.h"

namespace attnc::runtime {

/// A slot is a page, or all of a sequence. A slot's heads are neighbours, so decode reads a page in
/// one long piece, wherever it lies.
class CacheStorage {
 public:
  struct Sizes {
    attnc_dtype type;
    int64_t slots, heads, rows, dim, value_dim;
    bool latent = false;  ///< Whether the values are a view of the keys.
  };

  /// The caller must have checked the extents. Memory is not touched until it is written.
  CacheStorage(const attnc_library& library, const Sizes& sizes);

  const Sizes& sizes() const { return sizes_; }
  std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

  /// Makes `args` read some heads.
  void attach(attnc_attention_args& args, Range heads) const;

  /// How many floats the centres of a sequence's keys take, if it has any. A latent cache never
  /// has, since its keys are its values too.
  int64_t centre_size() const {
    return is_quantised(sizes_.type) && !sizes_.latent ? sizes_.heads * sizes_.dim : 0;
  }

  /// Stores one token of `k`, less its sequence's centres, and of `v`.
  void store(const Converter& converter, const attnc_tensor& k, const attnc_tensor& v, Place source,
             Place target, std::span<const float> centres) const;

  /// Undoes `store`, to rounding. `k` and `v` are f32.
  void load(const Converter& converter, Place source, const attnc_tensor& k, const attnc_tensor& v,
            Place target, std::span<const float> centres) const;

  /// Copies some tokens of a slot to the start of a slot in `to`, which may be this storage.
  void move_to_front(int64_t slot, Range tokens, const CacheStorage& to, int64_t to_slot) const;

  /// Calls `visit` with each tensor that has memory of its own.
  template <class Visit>
  void for_each_tensor(Visit visit) const {
    for (const attnc_tensor& t : tensors()) {
      if (is_present(t)) visit(t);
    }
  }

 private:
  void carve(Arena& arena);
  std::array<attnc_tensor, 4> tensors() const {
    return {keys_.rows, values_.rows, keys_.scales, values_.scales};
  }

  Sizes sizes_;
  CacheRows keys_, values_;  // A latent cache has no values here.
  size_t size_ = 0;
  Buffer memory_;
};

}  // namespace attnc::runtime
