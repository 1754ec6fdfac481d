// The table of options. Every call from Python reads its keywords by it, and the package makes
// PyTorch's operator from it.
#pragma once

#include <string_view>
#include <tuple>

#include "runtime/bindings/python/native/kinds.h"

namespace attnc::python {

/// These structs have fields for the options that the C API takes in other places.
template <class Args>
struct Threaded : Args {
  int64_t threads = 0;
};

struct AttentionCall : Threaded<AttentionArgs> {
  const char* arithmetic = nullptr;
  nb::handle cache_dtype = nb::none();
  int32_t heads_inside = 0;
};

struct LayerCall : LayerArgs {
  attnc_tensor tokens = {}, context_tokens = {};
};

struct ScalingSettings : RotaryScaling {
  int64_t pairs = 0;
};

struct LayerSettings : LayerConfig {
  int64_t dim() const {
    if (head_dim > 0) return head_dim;
    return kv_down_weight.data
               ? q_weight.rows / std::max<int64_t>(kept_heads ? kept_count : heads, 1)
               : proj_weight.rows / std::max<int64_t>(heads, 1);
  }
  /// How many gains the queries' normalisation has, and then the keys' or the values'.
  int64_t q_gains() const { return dim() * (norm_across_heads ? heads : 1); }
  int64_t kv_gains() const {
    return norm_across_heads && kv_heads > 0 ? dim() * kv_heads : q_gains();
  }
  /// How many pairs of a head's components rotate.
  int64_t pairs() const {
    const int64_t most = kv_down_weight.data ? kv_down_weight.rows - kv_up_weight.columns : dim();
    return (rotary_dim > 0 ? rotary_dim : most) / 2;
  }

  ScalingSettings scaling;
};

inline int64_t heads_of(const attnc_attention_args& a) { return a.q.shape[1]; }
inline int64_t heads_of(const attnc_layer_config& a) { return a.heads; }

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are fields.
#define ATTNC_OPTION(name, kind, ...) \
  if constexpr (requires { kind, std::tie(__VA_ARGS__); }) row(name, kind, __VA_ARGS__)

/// Calls `row(name, kind, fields...)` for each option that `a` has the fields of. So one row serves
/// attention, a layer's calls, its configuration and a paged cache's. None leaves the fields at
/// zero, which is the C API's default. A row may use the fields of the rows above it.
template <class Args, class Row>
void for_each_option(Args& a, Row row) {
  using namespace kinds;  // NOLINT(google-build-using-namespace)
  ATTNC_OPTION("heads", Count(), a.heads);
  ATTNC_OPTION("kv_heads", Count(), a.kv_heads);
  ATTNC_OPTION("head_dim", Count(), a.head_dim);
  ATTNC_OPTION("kept_heads", Integers(kAny), a.kept_heads, a.kept_count);

  ATTNC_OPTION("mask", Mask(), a.mask);
  ATTNC_OPTION("causal", Flag(), a.causal);
  ATTNC_OPTION("causal", Negation(), a.bidirectional);
  ATTNC_OPTION("scale", Real(), a.scale, a.has_scale);
  ATTNC_OPTION("softcap", Positive(), a.softcap);
  ATTNC_OPTION("window", Window(), a.window_left, a.window_right, a.has_window);
  ATTNC_OPTION("sinks", Reals(heads_of(a)), a.sinks);
  ATTNC_OPTION("alibi_slopes", Reals(heads_of(a)), a.alibi_slopes);
  ATTNC_OPTION("mask_slopes", Reals(heads_of(a)), a.mask_slopes);
  ATTNC_OPTION("tolerance", Real(), a.tolerance, a.has_tolerance);
  if constexpr (!requires { a.has_tolerance; }) ATTNC_OPTION("tolerance", Real(), a.tolerance);
  ATTNC_OPTION("dropout", Real(), a.dropout);
  ATTNC_OPTION("dropout_seed", Seed(), a.dropout_seed);

  ATTNC_OPTION("q_starts", Starts(), a.q_starts, a.sequences);
  ATTNC_OPTION("kv_starts", Integers(a.sequences + 1), a.kv_starts);
  ATTNC_OPTION("kv_lengths", Integers(a.sequences), a.kv_lengths);
  ATTNC_OPTION("q_offset", Offset{a.sequences}, a.q_offset, a.has_q_offset, a.q_offsets);
  ATTNC_OPTION("page_table", Integers(a.sequences, kAny), a.page_table, a.pages_per_sequence);
  ATTNC_OPTION("indices", Integers(a.q.shape[0], kAny, a.q.shape[2], kAny), a.indices,
               a.index_heads, a.index_count);
  ATTNC_OPTION("k_scales", Scales(), a.k_scales);
  ATTNC_OPTION("v_scales", Scales(), a.v_scales);
  ATTNC_OPTION("cache_dtype", CacheType(), a.cache_dtype);

  ATTNC_OPTION("starts", Starts(), a.starts, a.batch);
  ATTNC_OPTION("positions", Positions{a.tokens}, a.positions);
  ATTNC_OPTION("context", Tokens(), a.context_tokens);
  ATTNC_OPTION("padding", Integers(a.batch, int64_t{2}), a.padding);
  ATTNC_OPTION("skip_padding", Flag(), a.skip_padding);
  ATTNC_OPTION("rotary_cos", Tokens(), a.rotary_cos);
  ATTNC_OPTION("rotary_sin", Tokens(), a.rotary_sin);

  ATTNC_OPTION("cross", Flag(), a.cross);
  ATTNC_OPTION("borrows_cache", Flag(), a.borrows_cache);
  ATTNC_OPTION("gates", Reals(a.heads), a.gates);
  ATTNC_OPTION("distance_bias", Reals(a.heads, kAny), a.distance_bias, a.distance_count);
  ATTNC_OPTION("norm_across_heads", Flag(), a.norm_across_heads);
  ATTNC_OPTION("q_norm", Reals(a.q_gains()), a.q_norm);
  ATTNC_OPTION("k_norm", Reals(a.kv_gains()), a.k_norm);
  ATTNC_OPTION("v_norm", Reals(a.kv_gains()), a.v_norm);
  ATTNC_OPTION("q_down_norm", Reals(a.q_weight.columns), a.q_down_norm);
  ATTNC_OPTION("kv_down_norm", Reals(a.kv_up_weight.columns), a.kv_down_norm);
  ATTNC_OPTION("norm_epsilon", Positive(), a.norm_epsilon);
  ATTNC_OPTION("rotary", Choice{"halves interleaved"}, a.rotary);
  ATTNC_OPTION("rotary_base", Real(), a.rotary_base);
  ATTNC_OPTION("rotary_dim", Count(), a.rotary_dim);
  ATTNC_OPTION("rotary_frequencies", Reals(a.pairs()), a.rotary_frequencies);

  ATTNC_OPTION("rope_type", Choice{"linear llama3 yarn longrope"}, a.rope_type);
  ATTNC_OPTION("original_max_position_embeddings", Count(), a.original_max_position_embeddings);
  ATTNC_OPTION("truncate", Negation(), a.no_truncate);
  ATTNC_OPTION("factor", Positive(), a.factor);
  ATTNC_OPTION("low_freq_factor", Positive(), a.low_freq_factor);
  ATTNC_OPTION("high_freq_factor", Positive(), a.high_freq_factor);
  ATTNC_OPTION("beta_fast", Positive(), a.beta_fast);
  ATTNC_OPTION("beta_slow", Positive(), a.beta_slow);
  ATTNC_OPTION("attention_factor", Positive(), a.attention_factor);
  ATTNC_OPTION("short_factor", Reals(a.pairs), a.short_factor);
  ATTNC_OPTION("long_factor", Reals(a.pairs), a.long_factor);

  ATTNC_OPTION("heads_inside", Flag(), a.heads_inside);
  ATTNC_OPTION("arithmetic", Arithmetic(), a.arithmetic);
  ATTNC_OPTION("threads", Count{kMostThreads}, a.threads);
}

#undef ATTNC_OPTION

/// Returns the name of each option that `Args` takes, with that of its kind.
template <class Args>
nb::dict options_of() {
  Args args;
  const nb::dict names;
  for_each_option(args,
                  [&](const char* name, const auto& kind, auto&...) { names[name] = kind.kName; });
  return names;
}

/// Refuses a keyword that is no option of `Args`.
template <class Args>
void read_options(Reader& reader, const nb::dict& options, Args& args) {
  std::vector<std::pair<std::string_view, nb::handle>> given;
  given.reserve(options.size());
  static PyObject* known = nullptr;
  if (!known) known = options_of<Args>().release().ptr();
  for (const auto [name, value] : options) {
    const auto text = nb::cast<std::string_view>(name);
    require<nb::type_error>(PyDict_Contains(known, name.ptr()) == 1,
                            "unexpected keyword argument '{}'", text);
    if (!value.is_none()) given.emplace_back(text, value);
  }
  for_each_option(args, [&](const auto& name, const auto& kind, auto&... fields) {
    for (const auto& [keyword, value] : given) {
      if (keyword == std::string_view(name, std::size(name) - 1))
        kind.read({reader, value, name}, fields...);
    }
  });
}

}  // namespace attnc::python
