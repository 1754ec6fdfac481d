// One call of a layer: what its stages share, whichever kind of attention lies between them.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "runtime/call/layer/layer_shape.h"
#include "runtime/cpu/cache/growing_cache.h"
#include "runtime/cpu/forward/plan.h"
#include "runtime/cpu/inspect/statistics.h"
#include "runtime/cpu/layer/head_steps.h"
#include "runtime/cpu/layer/padding.h"
#include "runtime/cpu/projection/activations.h"
#include "runtime/cpu/projection/linear.h"

namespace attnc::runtime {

/// The arithmetic of a layer's call with this type of x.
Arithmetic permitted_for(const Backend& backend, const LayerShape& shape, attnc_dtype input);

class Run {
 public:
  Run(Arena& arena, const Backend& backend, const LayerShape& shape, const Padding& padding,
      GrowingCache* cache);

  /// A row of x or of the context, and one thread's scratch to work on it with.
  struct Token {
    int64_t row, b;
    int64_t index;   ///< Its place in its sequence, which counts the tokens in the cache.
    int64_t origin;  ///< Its row in the caller's x.
    const Rotary::Angles& angles;
    const Converter& converter;
  };

  /// Attention with its kernels, for up to this many heads and keys.
  Plan plan(attnc_dtype cache_type, int64_t dim, int64_t value_dim, const HeadMap::Bundle& bundle,
            int64_t uncached_keys) const;
  /// Has room for `plan_for(bundle)` of any bundle.
  template <class PlanFor>
  std::byte* take_workspace(Arena& arena, PlanFor plan_for) const {
    size_t most = 0;
    for (const HeadMap::Bundle& bundle : shape.map.bundles)
      most = std::max(most, plan_for(bundle).workspace_size());
    return arena.take<std::byte>(static_cast<int64_t>(most));
  }
  attnc_dtype key_type() const { return cache ? cache->storage().sizes().type : ATTNC_F32; }
  /// Makes a call's keys and values ragged, if they were made from gathered rows.
  void leave_out_padding(attnc_attention_args& call) const;
  Problem problem(attnc_attention_args call, Range heads) const;
  /// Also allocates what `attend` needs, since nothing may fail once the cache has changed.
  void check(const Plan& plan, const Problem& problem) const;
  /// Also gathers the statistics, if they are wanted.
  void attend(const Plan& plan, const Problem& problem, void* workspace) const;

  static RowView<float> take_rows(Arena& arena, int64_t rows, int64_t width) {
    return {arena.take<float>(rows, abi::odd_lines(width)), abi::odd_lines(width)};
  }

  Activations::Stored x() const { return {args.x, type, shape.d_model, shape.d_model}; }
  void project(const Linear& linear, const Activations::Stored& input,
               RowView<float> output) const {
    project(linear, input, output, {0, linear.width()});
  }
  void project(const Linear& linear, const Activations::Stored& input, RowView<float> output,
               Range outputs) const {
    project(linear, activations, input, output, outputs);
  }
  /// Projects the rows of `sources`.
  void project_sources(const Linear& linear, RowView<float> output, Range outputs) const;

  /// Calls `visit(token)` on the executor's threads. Each token is worth `width` elements.
  template <class Visit>
  void for_each_token(const Tokens& all, int64_t width, Visit visit) const;

  /// Puts a token's row of k and v in the cache, if there is one. If that awaits the centres of the
  /// token's sequence, `store_centred` does so instead, once all the keys are ready.
  void store(const Token& token, const attnc_tensor& k, const attnc_tensor& v) const {
    if (cache && !cache->awaits_centres(token.b))
      cache->store(token.converter, k, v, token.row, token.b, token.index);
  }
  void store_centred(const attnc_tensor& k, const attnc_tensor& v) const;

  /// Finds what `aim` needs, and checks that it suits the cache, which must have reserved the
  /// tokens.
  void prepare(const Rotary& rotary) const;
  void aim(const Rotary& rotary, const Token& token) const;

  const Backend& backend;
  const LayerShape& shape;
  const attnc_layer_args& args;
  GrowingCache* const cache;
  const Tokens batch;
  const Tokens sources;  ///< Those that keys and values are made from.
  const bool apart;      ///< Whether those are other rows than the queries'.
  const int64_t tokens;
  const Executor executor;
  const attnc_dtype type;
  const Arithmetic permitted;
  const Activations activations;
  std::optional<attnc_statistics_args> statistics;

 private:
  struct Scratch {
    Scratch(Arena& arena, const Backend& backend, const LayerShape& shape)
        : angles(arena, backend, shape.head_dim),
          converter(arena, backend, std::max(shape.head_dim, shape.rank + shape.shared)) {}

    Rotary::Angles angles;
    Converter converter;
  };

  /// A call that has overwritten some of its cache runs to its end.
  Executor make_executor();
  /// Has room to convert `rows` inputs of a projection, if this call must convert any.
  Activations take_activations(Arena& arena, int64_t rows, int64_t widest) const;
  void project(const Linear& linear, const Activations& converter, const Activations::Stored& input,
               RowView<float> output, Range outputs) const;
  void check_angles(const attnc_tensor& table, std::string_view name, int64_t pairs) const;

  const void* source_rows_;
  const Activations source_activations_;
  mutable std::optional<StatisticsPlan> statistics_plan_;
  int64_t scratch_size_;
  std::byte* scratch_;
  int64_t* reach_;  // One past each sequence's greatest position.
  int32_t* q_offsets_;
};

template <class Visit>
void Run::for_each_token(const Tokens& all, int64_t width, Visit visit) const {
  const Executor team = executor.for_work(8.0 * static_cast<double>(all.count() * width));
  team.share(all.count(), [&](int64_t thread, Executor::Queue& queue) {
    Arena arena(scratch_ + (thread * scratch_size_));
    const Scratch own(arena, backend, shape);
    queue.drain([&](int64_t row) {
      const int64_t b = all.sequence_of(row);
      const int64_t index = all.place(b, row) + (cache ? cache->first_new(b) : 0);
      visit(Token{row, b, index, all.origin(b, row), own.angles, own.converter});
    });
  });
}

}  // namespace attnc::runtime
