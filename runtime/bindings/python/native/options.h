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

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are fields.
#define ATTNC_OPTION(name, kind, ...) \
  if constexpr (requires { kind, std::tie(__VA_ARGS__); }) row(name, kind, __VA_ARGS__)

/// Calls `row(name, kind, fields...)` for each option that `a` has the fields of. So one row serves
/// attention, a layer's calls, its configuration and a paged cache's. None leaves the fields at
/// zero, which is the C API's default. A row may use the fields of the rows above it.
template <class Args, class Row>
void for_each_option(Args& a, Row row) {
  using namespace kinds;  // NOLINT(google-build-using-namespace)
  ATTNC_OPTION("mask", Mask(), a.mask);
  ATTNC_OPTION("causal", Flag(), a.causal);
  ATTNC_OPTION("causal", Negation(), a.bidirectional);
  ATTNC_OPTION("scale", Real(), a.scale, a.has_scale);
  ATTNC_OPTION("softcap", Positive(), a.softcap);
  ATTNC_OPTION("window", Window(), a.window_left, a.window_right, a.has_window);
  ATTNC_OPTION("sinks", Reals(a.q.shape[1]), a.sinks);
  ATTNC_OPTION("alibi_slopes", Reals(a.q.shape[1]), a.alibi_slopes);
  ATTNC_OPTION("mask_slopes", Reals(a.q.shape[1]), a.mask_slopes);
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

  ATTNC_OPTION("heads_inside", Flag(), a.heads_inside);
  ATTNC_OPTION("arithmetic", Arithmetic(), a.arithmetic);
  ATTNC_OPTION("threads", Threads(), a.threads);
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
    if (PyDict_Contains(known, name.ptr()) != 1)
      throw nb::type_error(nb::str("unexpected keyword argument {!r}").format(name).c_str());
    if (!value.is_none()) given.emplace_back(nb::cast<std::string_view>(name), value);
  }
  for_each_option(args, [&](const auto& name, const auto& kind, auto&... fields) {
    for (const auto& [keyword, value] : given) {
      if (keyword == std::string_view(name, std::size(name) - 1))
        kind.read({reader, value, name}, fields...);
    }
  });
}

}  // namespace attnc::python
