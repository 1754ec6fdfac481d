#include "runtime/cpu/layer/layer.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/base/tensor.h"
#include "runtime/call/target.h"
#include "runtime/cpu/forward/plan.h"
#include "runtime/cpu/inspect/statistics.h"
#include "runtime/cpu/layer/activations.h"

namespace attnc::runtime {
namespace {

Executor executor_for(const Backend& backend, const attnc_layer_args& args) {
  Executor executor = backend.executor;
  if (args.threads != 0) executor.threads = checked_threads(args.threads);
  return executor;
}

/// The rows of the QKV weight that make the product's outputs.
std::vector<int64_t> qkv_rows(const LayerShape& shape, const Rotary& rotary) {
  const std::vector<int64_t> live = shape.map.stored.qkv_rows(shape.map.live, shape.head_dim);
  std::vector<int64_t> rows(live.size());
  for (int64_t x = 0; x < std::ssize(rows); ++x) rows[x] = live[rotary.source_row(x)];
  return rows;
}

/// The columns of the output weight that meet the product's inputs.
std::vector<int64_t> proj_columns(const LayerShape& shape) {
  return shape.map.stored.proj_columns(shape.map.live, shape.head_dim);
}

}  // namespace

Layer::Layer(const Backend& backend, const attnc_layer_config& config)
    : shape_(config),
      selection_(backend, {ATTNC_F32, ATTNC_F32, shape_.head_dim, shape_.head_dim}),
      rotary_(config, shape_.heads + shape_.kv_heads, shape_.head_dim),
      qkv_(backend, config.qkv_weight, config.qkv_bias, qkv_rows(shape_, rotary_),
           every_index(shape_.d_model)),
      proj_(backend, config.proj_weight, config.proj_bias, every_index(shape_.d_model),
            proj_columns(shape_)) {}

Cache Layer::make_cache(int64_t batch, int64_t capacity, attnc_dtype type) const {
  return {selection_.backend, type, batch, shape_.map.live.kv_heads, capacity, shape_.head_dim};
}

void Layer::check(const Cache& cache) const {
  require(cache.kernels() == selection_.backend.kernels &&
              cache.heads() == shape_.map.live.kv_heads &&
              cache.storage().sizes().dim == shape_.head_dim,
          "the cache was created for a layer with other heads or gates, or other kernels");
}

void Layer::check(const PagedCache& cache) const {
  const CacheStorage::Sizes& s = cache.storage().sizes();
  require(!s.latent, "the paged cache is latent, but this layer has values of its own");
  require(s.heads == shape_.kv_heads && s.dim == shape_.head_dim && s.value_dim == s.dim,
          "the paged cache has {} key heads with dimensions {} and {}, but the layer runs {} with "
          "dimension {}",
          s.heads, s.dim, s.value_dim, shape_.kv_heads, shape_.head_dim);
}

Selection Layer::selection_for(const GrowingCache* cache, attnc_dtype input) const {
  Signature signature = selection_.signature;
  if (cache) signature.cache_type = cache->storage().sizes().type;
  return Selection(selection_.backend, signature).in(permitted(input));
}

Arithmetic Layer::permitted(attnc_dtype input) const {
  return selection_.backend.permitted(input == ATTNC_BF16 && qkv_.type() == ATTNC_BF16 &&
                                      proj_.type() == ATTNC_BF16);
}

// A call's length is unknown here, so this is for many tokens.
std::string Layer::describe() const {
  const Selection for_f32 = selection_.in(permitted(ATTNC_F32));
  const Arithmetic for_bf16 = selection_.in(permitted(ATTNC_BF16)).prefill->arithmetic;
  return fmt::format("{}{}, {} projection schedule", for_f32.describe(kMaxExtent),
                     for_bf16 == for_f32.prefill->arithmetic ? "" : " (bf16 if x is)",
                     qkv_.tuned(qkv_.fastest(for_f32.permitted)) ? "tuned" : "default");
}

void Layer::read_weights(const attnc_unpacked_weights& out) const {
  const int64_t width = std::ssize(shape_.map.stored.heads) * shape_.head_dim;
  const int64_t rows = width + (2 * std::ssize(shape_.map.stored.kv_heads) * shape_.head_dim);
  const auto check = [](const attnc_tensor& t, std::string_view name, attnc_dtype type,
                        int64_t height, int64_t columns) {
    if (!is_present(t)) return;
    check_output(t, name, type, {1, 1, height, columns});
    check_data(t, name);
  };
  check(out.qkv_weight, "qkv_weight", qkv_.type(), rows, shape_.d_model);
  check(out.proj_weight, "proj_weight", proj_.type(), shape_.d_model, width);
  check(out.qkv_bias, "qkv_bias", ATTNC_F32, 1, rows);
  check(out.proj_bias, "proj_bias", ATTNC_F32, 1, shape_.d_model);

  const std::vector<int64_t> model = every_index(shape_.d_model);
  const std::vector<int64_t> columns = proj_columns(shape_);
  qkv_.unpack(out.qkv_weight, out.qkv_bias, qkv_rows(shape_, rotary_), model);
  proj_.unpack(out.proj_weight, out.proj_bias, model, columns);
}

/// One run, and the workspace that it carves.
class Layer::Call {
 public:
  Call(Arena& arena, const Layer& layer, const attnc_layer_args& args, const GrowingCache* cache)
      : layer_(layer),
        shape_(layer.shape_),
        args_(args),
        batch_{args.batch, args.length, args.starts},
        tokens_(token_count(args)),
        executor_(executor_for(layer.selection_.backend, args)),
        type_(activation_type(args)),
        selection_(layer.selection_for(cache, type_)),
        activations_(arena, selection_.backend, executor_, tokens_,
                     is_all_f32() ? 0 : std::max(shape_.d_model, shape_.heads * shape_.head_dim)),
        output_(take_rows(arena, type_ == ATTNC_F32 ? 0 : shape_.d_model)),
        most_keys_(cache ? cache->capacity() : tokens_),
        qkv_(take_rows(arena, shape_.qkv_width())),
        heads_(take_rows(arena, shape_.heads * shape_.head_dim)),
        token_scratch_size_(static_cast<int64_t>(size_of<TokenScratch>(layer))),
        token_scratch_(arena.take<std::byte>(executor_.threads, token_scratch_size_)),
        attention_workspace_(arena.take<std::byte>(attention_workspace_size())) {}

  void run(GrowingCache* cache) const {
    refuse_stream(args_.stream);
    check_activations();
    if (cache) cache->reserve(batch_);
    for_each_problem(cache, [&](const Problem& problem) {
      problem.check_contents(*selection_.backend.library);
    });
    Statistics statistics;
    if (args_.statistics) {
      check_statistics(statistics.emplace(checked_struct(args_.statistics, "statistics")),
                       attnc_bhsd(nullptr, ATTNC_F32, args_.starts ? 1 : args_.batch,
                                  shape_.named_heads, args_.length, 1));
      fill_with_nan(*statistics);
    }
    cache ? cache->fill([&] { compute(cache, statistics); }) : compute(nullptr, statistics);
  }

 private:
  using Statistics = std::optional<attnc_statistics_args>;

  struct TokenScratch {
    TokenScratch(Arena& arena, const Layer& layer)
        : rotary(arena, layer.rotary_, layer.selection_.backend),
          converter(arena, layer.selection_.backend, layer.shape_.head_dim) {}

    Rotary::Scratch rotary;
    Converter converter;
  };

  void compute(GrowingCache* cache, const Statistics& statistics) const {
    project(layer_.qkv_, {args_.x, type_, shape_.d_model, shape_.d_model}, qkv_);
    if (shape_.heads > 0 && (cache || layer_.rotary_.enabled())) rotate_and_store(cache);
    for_each_problem(cache, [&](const Problem& problem) {
      plan_for(problem.extents.heads, problem.extents.kv_heads).run(problem, attention_workspace_);
      if (statistics) gather_statistics(selection_, executor_, problem, *statistics);
    });
    apply_gates();
    project(layer_.proj_, {heads_.data, ATTNC_F32, heads_.stride, shape_.heads * shape_.head_dim},
            type_ == ATTNC_F32 ? RowView<float>{args_.y, shape_.d_model} : output_);
    if (type_ != ATTNC_F32)
      activations_.narrow(output_, {args_.y, type_, shape_.d_model, shape_.d_model});
    if (args_.contributions) write_contributions();
  }

  bool is_all_f32() const {
    return type_ == ATTNC_F32 && layer_.qkv_.fastest(selection_.permitted) == Arithmetic::f32 &&
           layer_.proj_.fastest(selection_.permitted) == Arithmetic::f32;
  }

  void project(const Linear& linear, const Activations::Stored& input,
               RowView<float> output) const {
    const Arithmetic arithmetic = linear.fastest(selection_.permitted);
    linear.apply(arithmetic, activations_.as_words(input, arithmetic), output, tokens_, executor_);
  }

  /// Any division of the tokens into sequences must fit.
  Plan plan_for(int64_t heads, int64_t kv_heads) const {
    return {selection_, {args_.batch, heads, kv_heads, tokens_, most_keys_}, executor_};
  }

  int64_t attention_workspace_size() const {
    size_t most = 0;
    for (const auto& [heads, kv_heads] : shape_.map.bundles)
      most = std::max(most, plan_for(heads.size(), kv_heads.size()).workspace_size());
    return static_cast<int64_t>(most);
  }

  template <class Visit>
  void for_each_problem(GrowingCache* cache, Visit visit) const {
    for (const HeadMap::Bundle& bundle : shape_.map.bundles) {
      attnc_attention_args attention = shape_.attention_args(args_, qkv_, heads_, bundle);
      if (cache) cache->attach(attention, bundle.kv_heads);
      visit(Problem(attention, Problem::Wants::output,
                    {&shape_.map.live.heads[bundle.heads.begin], shape_.named_heads}));
    }
  }

  Range columns_of(int64_t head) const {
    return {head * shape_.head_dim, (head + 1) * shape_.head_dim};
  }

  void apply_gates() const {
    for (int64_t head = 0; head < shape_.heads; ++head) {
      const float gate = shape_.map.gates[head];
      for (int64_t token = 0; gate != 1 && token < tokens_; ++token) {
        for (float& value : std::span(heads_[token] + columns_of(head).begin, shape_.head_dim))
          value *= gate;
      }
    }
  }

  void write_contributions() const {
    const int64_t stride = shape_.named_heads * shape_.d_model;
    if (shape_.heads < shape_.named_heads) std::fill_n(args_.contributions, tokens_ * stride, 0.0f);
    for (int64_t head = 0; head < shape_.heads; ++head) {
      layer_.proj_.apply_part(
          {heads_.data, heads_.stride}, columns_of(head),
          {args_.contributions + (shape_.map.live.heads[head] * shape_.d_model), stride}, tokens_,
          executor_);
      // The next head may begin in the middle of a pair of weights, and then reads this column too.
      for (int64_t token = 0; token < tokens_; ++token) heads_[token][columns_of(head).last()] = 0;
    }
  }

  RowView<float> take_rows(Arena& arena, int64_t width) const {
    return {arena.take<float>(tokens_, abi::odd_lines(width)), abi::odd_lines(width)};
  }

  int64_t sequence_of(int64_t token) const {
    if (!args_.starts) return token / args_.length;
    return std::upper_bound(args_.starts, args_.starts + args_.batch, token) - args_.starts - 1;
  }

  void check_activations() const {
    if (type_ != ATTNC_F32) require_type(*selection_.backend.library, type_);
    check_data(attnc_bhsd(args_.x, type_, 1, 1, tokens_, 1), "x");
    check_data(attnc_bhsd(args_.y, type_, 1, 1, tokens_, 1), "y");
    if (!args_.starts) return;
    check_starts(args_.starts, "starts", args_.batch, tokens_);
    require(args_.starts[0] == 0 && args_.starts[args_.batch] == tokens_,
            "starts runs from {} to {}, but it must run from 0 to the length, {}", args_.starts[0],
            args_.starts[args_.batch], tokens_);
  }

  void rotate_and_store(const GrowingCache* cache) const {
    const attnc_tensor qkv = {qkv_.data,
                              ATTNC_F32,
                              {1, shape_.heads + (2 * shape_.kv_heads), tokens_, shape_.head_dim},
                              {0, shape_.head_dim, qkv_.stride, 1}};
    const int64_t first_value = shape_.heads + shape_.kv_heads;
    const attnc_tensor k = some_heads(qkv, {shape_.heads, first_value});
    const attnc_tensor v = some_heads(qkv, {first_value, qkv.shape[kHead]});
    const abi::TargetKernels& kernels = *layer_.selection_.backend.kernels;
    const Executor executor =
        executor_.for_work(8.0 * static_cast<double>(tokens_ * shape_.qkv_width()));
    executor.share(tokens_, [&](int64_t thread, Executor::Queue& queue) {
      Arena arena(token_scratch_ + (thread * token_scratch_size_));
      const TokenScratch scratch(arena, layer_);
      queue.drain([&](int64_t token) {
        const int64_t b = sequence_of(token);
        const int64_t position = token - batch_.of(b).begin + (cache ? cache->first_new(b) : 0);
        if (layer_.rotary_.enabled())
          layer_.rotary_.apply(kernels, scratch.rotary, qkv_[token], position);
        if (cache)
          cache->storage().store(scratch.converter, k, v, {0, token}, cache->place_of(b, position));
      });
    });
  }

  const Layer& layer_;
  const LayerShape& shape_;
  const attnc_layer_args& args_;
  NewTokens batch_;
  int64_t tokens_;
  Executor executor_;
  attnc_dtype type_;
  Selection selection_;
  Activations activations_;
  RowView<float> output_;  // before it is narrowed to y
  int64_t most_keys_;
  RowView<float> qkv_, heads_;
  int64_t token_scratch_size_;
  std::byte *token_scratch_, *attention_workspace_;
};

size_t Layer::workspace_size(const attnc_layer_args& args, const GrowingCache* cache) const {
  return size_of<Call>(*this, args, cache);
}

void Layer::run(const attnc_layer_args& args, GrowingCache* cache, void* workspace,
                size_t size) const {
  const size_t needed = workspace_size(args, cache);
  const Buffer own = workspace ? nullptr : allocate(needed);
  if (workspace) require_workspace(workspace, size, needed);
  Arena arena(workspace ? workspace : own.get());
  Call(arena, *this, args, cache).run(cache);
}

}  // namespace attnc::runtime
