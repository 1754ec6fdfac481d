// How tokens are appended to either kind of cache.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/cpu/cache/centres.h"
#include "runtime/cpu/cache/storage.h"

namespace attnc::runtime {

/// The tokens of a batch: `length` for each sequence, or else as `starts` divides them.
struct NewTokens {
  int64_t batch, length;
  const int32_t* starts = nullptr;
  bool replace = false;   ///< Whether they take the place of all that the cache holds.
  bool are_held = false;  ///< Whether they are its last already. A paged cache does not take those.

  int64_t count() const { return starts ? length : batch * length; }
  Range of(int64_t b) const {
    return starts ? Range{starts[b], starts[b + 1]} : Range{b * length, (b + 1) * length};
  }
  int64_t sequence_of(int64_t row) const {
    return starts ? std::upper_bound(starts, starts + batch, row) - starts - 1 : row / length;
  }
};

/// An append calls `reserve`, and then `fill`. `b` is an index into that append's batch.
class GrowingCache : public KeyCentres {
 public:
  virtual const CacheStorage& storage() const = 0;
  /// No sequence holds more tokens than this between appends.
  virtual int64_t capacity() const = 0;

  /// Fails unless the tokens fit. It changes nothing that a user can see.
  virtual void reserve(const NewTokens& tokens) = 0;
  /// Makes `args` read some heads, reserved tokens included. They are there only inside `fill`.
  virtual void attach(attnc_attention_args& args, Range heads) = 0;
  /// For Problem::start_pages_at, after `attach`.
  virtual const int32_t* first_pages() const { return nullptr; }

  /// Whether `attach` counts some sequence's keys from another token than its first.
  virtual bool has_slid() const { return false; }

  /// The length without the reserved tokens.
  virtual int64_t first_new(int64_t b) const = 0;
  virtual Place place_of(int64_t b, int64_t position) const = 0;
  /// Whether LongRoPE turned a sequence's keys by its long factors, if a layer has said.
  virtual std::optional<bool>& has_long_keys(int64_t b) = 0;

  /// Whether the reserved tokens are the first of a sequence whose keys may be centred. Inside
  /// `fill`, they are then given to `centre` before any is stored.
  bool awaits_centres(int64_t b) const { return storage().centre_size() > 0 && first_new(b) == 0; }
  void centre(const Converter& converter, int64_t b, const attnc_tensor& k, Range rows) {
    choose_centres(converter, k, rows, centres_of(b));
  }
  /// Stores a row of `k` and `v` as the token at `position`.
  void store(const Converter& converter, const attnc_tensor& k, const attnc_tensor& v, int64_t row,
             int64_t b, int64_t position) const {
    storage().store(converter, k, v, {0, row}, place_of(b, position), centres(b));
  }

  /// Whether the reserved tokens leave intact all that the cache holds, until `fill` returns.
  virtual bool can_abandon() const = 0;

  /// Calls `write`, which stores the reserved tokens. It may throw only if `can_abandon`, and the
  /// cache is then as it was.
  template <class Write>
  void fill(Write write) {
    claim();
    try {
      write();
    } catch (...) {
      abandon();
      throw;
    }
    commit();
  }

 protected:
  GrowingCache() = default;
  GrowingCache(GrowingCache&&) = default;
  ~GrowingCache() = default;

 private:
  /// After `reserve`, it has room for the centres that a sequence awaits.
  virtual std::vector<float>& centres_of(int64_t b) = 0;
  virtual void claim() {}
  virtual void abandon() {}
  virtual void commit() = 0;
};

}  // namespace attnc::runtime
