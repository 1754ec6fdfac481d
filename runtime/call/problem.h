// The arguments of an attention call, checked, with their defaults filled in.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>

#include "runtime/base/range.h"
#include "runtime/base/tensor.h"
#include "runtime/call/library.h"
#include "runtime/call/param_block.h"

namespace attnc::runtime {

/// The sizes that a plan is made for.
struct Extents {
  int64_t sequences, heads, kv_heads;
  int64_t q_length, kv_length;  ///< Upper bounds on every sequence's lengths.
  int64_t index_count = 0;

  int64_t group() const { return kv_heads == 0 ? 0 : heads / kv_heads; }
  Range key_heads_of(Range some) const {
    return {some.begin / group(), ceil_div(some.end, group())};
  }
};

/// One sequence of a batch, and where it lies in the tensors.
struct Sequence {
  int64_t index;
  int64_t q_batch, q_start, q_length;
  int64_t kv_batch, kv_start, kv_length;
  int64_t q_offset;

  abi::SequenceFacts facts() const {
    return {i32(index), i32(q_offset), i32(q_length), i32(kv_length)};
  }
};

/// Attention shares these checks with the layer and the caches.
void check_window(bool has_window, int64_t left, int64_t right);
void check_tolerance(float tolerance);
void check_slopes_and_sinks(const float* alibi_slopes, const float* sinks, int64_t heads);
void check_starts(const int32_t* starts, std::string_view name, int64_t sequences, int64_t rows);

/// Returns the scalar options that a layer gives to each of its calls of attention.
attnc_attention_args checked_attention_options(const attnc_layer_config& config);

/// The index by which masks, specs and statistics know each head, when a call computes only some of
/// a layer's `all` heads. The indices ascend among the heads that share a key head.
struct HeadNames {
  const int32_t* list = nullptr;
  int64_t all = 0;
};

class DistanceBias;

/// What a quantised cache has subtracted from its keys.
class KeyCentres {
 public:
  /// Returns a key for each head of batch entry `b`, or none if its keys are as they were given.
  virtual std::span<const float> centres(int64_t b) const = 0;

 protected:
  ~KeyCentres() = default;
};

class Problem {
 public:
  enum class Wants : uint8_t { output, weights };

  /// Checks all that can be checked without following a pointer.
  explicit Problem(const attnc_attention_args& args, Wants wants = Wants::output,
                   HeadNames names = {});

  /// Checks the params struct, without reading its arrays.
  void check_params(const attnc_library& library) const;
  /// Checks the pointers and the params, without reading any tensor or list.
  void check_pointers(const attnc_library& library) const;
  /// Calls check_pointers, and then checks the lengths, pages, slopes and sinks.
  void check_contents(const attnc_library& library) const;

  /// A ragged batch's mask is indexed from the start of each sequence. An axis is *packed* if it is
  /// as long as the whole batch, which suggests that the caller meant it to be indexed like q and
  /// k.
  struct PackedAxes {
    bool rows = false, columns = false;
    bool any() const { return rows || columns; }
  };
  PackedAxes packed_axes() const;
  [[noreturn]] void refuse_packed_mask() const;

  /// Fails unless this call has the plan's signature and fits within its extents.
  void check_within(const Signature& planned, const Extents& largest) const;

  int32_t name_of(int64_t head) const { return names_.list ? names_.list[head] : i32(head); }
  Sequence sequence(int64_t b) const;
  /// How many keys a sequence has room for, which may be more than its length.
  int64_t capacity(const Sequence& s) const {
    return args.kv_starts ? args.kv_starts[s.index + 1] - s.kv_start : extents.kv_length;
  }
  /// Has each sequence's row of the page table begin with this one of its pages, so that the table
  /// need not be as long as a history that the window has left.
  void start_pages_at(const int32_t* first_pages);
  int64_t first_page(const Sequence& s) const { return first_pages_ ? first_pages_[s.index] : 0; }
  /// The sequence's row of the page table, from `first_page` on.
  const int32_t* pages(const Sequence& s) const {
    return args.page_table + (s.index * args.pages_per_sequence);
  }
  int32_t page(const Sequence& s, int64_t n) const { return pages(s)[n - first_page(s)]; }
  /// The CPU reads whole vectors of keys, so a band that begins at `key` may need an earlier page.
  static int64_t first_page_read(int64_t key, int64_t page_size) {
    constexpr int64_t kMostLanes = 16;
    return round_down(key, kMostLanes) / page_size;
  }

  /// Whether each value is the start of its key, as in latent attention.
  bool values_are_in_keys() const;

  /// Whether a token's keys of all the heads lie side by side, and so do its values.
  bool has_heads_in_tokens() const {
    return are_adjacent(args.k, kHead) && are_adjacent(args.v, kHead);
  }

  /// Whether a page's keys of all the heads lie one head after another, and so do its values.
  bool has_heads_in_pages() const {
    return args.page_table && has_dense_rows() &&
           std::ranges::all_of(std::array{&args.k, &args.v}, [](const attnc_tensor* t) {
             return t->strides[kHead] == t->shape[kRow] * t->strides[kRow];
           });
  }
  /// Whether nothing lies between a head's keys, or between its values.
  bool has_dense_rows() const { return are_adjacent(args.k, kRow) && are_adjacent(args.v, kRow); }

  /// Whether a sequence uses its tolerance. With more rows or fewer keys, too few values could be
  /// left out to repay the choice.
  bool omits_values(const Sequence& s) const {
    constexpr int64_t kTooFewKeys = 1024;
    return args.tolerance > 0 && args.dropout == 0 && !has_indices() &&
           rows_together(s.q_length) <= abi::kFewRows && band(s).size() > kTooFewKeys;
  }

  /// Says that the keys are those of a cache with these centres, from its head `first_head` on.
  void centre_keys(const KeyCentres& centres, int64_t first_head) {
    key_centres_ = &centres;
    first_centre_ = first_head;
  }
  /// Returns the centre of each key head, or null if the results do not need them. A centre moves
  /// all of a row's scores alike, and the softmax alone cannot tell.
  const float* needed_centres(const attnc_library& library, const Sequence& s) const;

  /// With chosen keys, each query walks its own list, where it would have walked the keys.
  bool has_indices() const { return args.index_heads != 0; }
  const int32_t* indices(const Sequence& s, int64_t kv_head, int64_t query) const {
    const int64_t head = (s.q_batch * args.index_heads) + (args.index_heads == 1 ? 0 : kv_head);
    return args.indices + (((head * args.q.shape[kRow]) + s.q_start + query) * args.index_count);
  }
  /// The keys, or the entries of a list, that a sequence's queries walk.
  Range walk(const Sequence& s) const {
    return has_indices() ? Range{0, args.index_count} : band(s);
  }
  /// How many of a sequence's query rows can share a walk.
  int64_t rows_together(int64_t q_length) const {
    return (has_indices() ? std::min<int64_t>(q_length, 1) : q_length) * extents.group();
  }

  const void* params(const attnc_library& library) const {
    return args.params ? args.params : library.default_params;
  }

  /// The steps that every score takes, given the part of the scale that is applied elsewhere.
  abi::Steps steps(const attnc_library& library, float folded_scale) const;
  /// The part of the scale that can go into the queries. That is all of one that shrinks them, and
  /// none of another, so nothing overflows unless the scaled score does.
  float query_factor() const { return std::abs(scale) <= 1 ? scale : 1; }

  abi::Param::Array array(const attnc_library& library, const abi::Param& param) const {
    return array_in(params(library), param);
  }

  /// As dsl::Dropout takes them.
  float dropout_factor() const {
    return args.dropout == 1 ? 0 : static_cast<float>(1 / (1 - args.dropout));
  }
  int32_t dropout_threshold() const {
    return i32(static_cast<int64_t>(std::ldexp(args.dropout, 31)) - 1);
  }
  /// No output is larger. Dropout scales the weights up, so only without it is the output a mean.
  float output_limit() const { return args.dropout == 0 ? largest_finite(args.v.dtype) : INFINITY; }

  /// How far before and after its position causality and the window let a query see.
  struct Reach {
    int64_t left, right;
  };
  Reach reach() const { return reach_; }

  /// Returns the keys that a query at `position` can see, given causality, the window and the
  /// sequence's length. Neither end of this band decreases as the position grows.
  Range band(const Sequence& sequence, int64_t position) const {
    const auto inside = [&](int64_t key) {
      return std::clamp<int64_t>(key, 0, sequence.kv_length);
    };
    return {inside(position - reach_.left), inside(position + reach_.right + 1)};
  }

  /// The smallest range that holds the bands of all the sequence's queries.
  Range band(const Sequence& s) const {
    return {band(s, s.q_offset).begin, band(s, s.q_offset + s.q_length - 1).end};
  }

  attnc_attention_args args;
  Signature signature{};
  Extents extents{};
  float scale = 1;
  const DistanceBias* distance_bias = nullptr;  ///< Only a layer on the CPU has one.

 private:
  void check_queries();
  void check_keys();
  void check_values();
  void check_options();
  void check_mask() const;
  void check_indices();
  void check_sequence(int64_t b) const;
  void check_mask_is_unambiguous() const;

  const int32_t* first_pages_ = nullptr;
  const KeyCentres* key_centres_ = nullptr;
  int64_t first_centre_ = 0;
  Wants wants_;
  HeadNames names_;
  Reach reach_{};
};

}  // namespace attnc::runtime
