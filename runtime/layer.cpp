#include "runtime/layer.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "runtime/plan.h"
#include "runtime/tensor.h"

namespace attnc::runtime {
namespace {

bool is_present(const attnc_matrix& m) { return m.data || m.dtype != ATTNC_NONE; }

/// An odd number of cache lines, so that the rows of a block spread over all cache sets.
int64_t scattering_stride(int64_t width) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return (ceil_div(width, kLine) | 1) * kLine;
}

int64_t token_count(const attnc_layer_args& args) {
  require(
      args.batch >= 0 && args.batch <= kMaxExtent && args.length >= 0 && args.length <= kMaxExtent,
      "batch is {} and length is {}; each must be from 0 to {}", args.batch, args.length,
      kMaxExtent);
  return args.starts ? args.length : args.batch * args.length;
}

Workers workers_for(const Backend& backend, const attnc_layer_args& args) {
  return args.threads == 0 ? backend.workers
                           : checked_workers(args.threads, backend.workers.executor);
}

}  // namespace

LayerShape::LayerShape(const attnc_layer_config& config)
    : d_model(config.qkv_weight.columns),
      heads(config.heads),
      kv_heads(config.kv_heads == 0 ? heads : config.kv_heads),
      head_dim(config.head_dim) {
  require(is_present(config.qkv_weight), "qkv_weight is absent");
  require(d_model > 0 && d_model <= kMaxExtent,
          "qkv_weight has {} columns, but d_model must be at least 1", d_model);
  require(heads > 0 && heads <= kMaxHeads, "heads is {}; it must be from 1 to {}", heads,
          kMaxHeads);
  require(kv_heads > 0 && heads % kv_heads == 0,
          "heads is {}, which is not a multiple of the {} kv_heads", heads, kv_heads);
  if (head_dim == 0) {
    require(d_model % heads == 0, "d_model is {}, which is not divisible by the {} heads", d_model,
            heads);
    head_dim = d_model / heads;
  }
  require(head_dim > 0 && head_dim <= kMaxExtent, "head_dim is {}; it must be positive", head_dim);
  check_matrix(config.qkv_weight, "qkv_weight", qkv_width(), d_model);
  check_matrix(config.proj_weight, "proj_weight", d_model, heads * head_dim);
  if (is_present(config.qkv_bias)) check_matrix(config.qkv_bias, "qkv_bias", 1, qkv_width());
  if (is_present(config.proj_bias)) check_matrix(config.proj_bias, "proj_bias", 1, d_model);
}

Layer::Layer(const Backend& backend, const attnc_layer_config& config)
    : shape_(config),
      selection_(backend, {ATTNC_F32, ATTNC_F32, shape_.head_dim, shape_.head_dim}),
      has_scale_(config.has_scale != 0),
      scale_(config.scale),
      rotary_(config, shape_.heads + shape_.kv_heads, shape_.head_dim),
      qkv_(backend, config.qkv_weight, config.qkv_bias,
           [this](int64_t x) { return rotary_.source_row(x); }),
      proj_(backend, config.proj_weight, config.proj_bias) {
  check_scale(has_scale_, scale_);
}

Cache Layer::make_cache(int64_t batch, int64_t capacity, attnc_dtype type) const {
  require(is_float(type) || type == ATTNC_I8,
          "the cache is {}, but it must be f32, f16, bf16 or i8", type_name(type));
  return {{selection_.backend, {ATTNC_F32, type, shape_.head_dim, shape_.head_dim}},
          batch,
          shape_.kv_heads,
          capacity};
}

std::string Layer::describe() const {
  return fmt::format("{}, {} projection schedule", selection_.describe(),
                     qkv_.tuned() ? "tuned" : "default");
}

/// One run, and the workspace that it carves.
class Layer::Call {
 public:
  Call(Arena& arena, const Layer& layer, const attnc_layer_args& args, const Cache* cache)
      : layer_(layer),
        shape_(layer.shape_),
        args_(args),
        tokens_(token_count(args)),
        workers_(workers_for(layer.selection_.backend, args)),
        // Any division of the tokens into sequences must fit.
        plan_(cache ? cache->selection() : layer.selection_,
              {args.batch, shape_.heads, shape_.kv_heads, tokens_,
               cache ? cache->capacity() : tokens_},
              workers_),
        qkv_(take_rows(arena, shape_.qkv_width())),
        heads_(take_rows(arena, shape_.heads * shape_.head_dim)),
        token_scratch_size_(static_cast<int64_t>(size_of<TokenScratch>(layer))),
        token_scratch_(arena.take<std::byte>(workers_.threads, token_scratch_size_)),
        attention_workspace_(arena.take<std::byte>(static_cast<int64_t>(plan_.workspace_size()))) {}

  void run(Cache* cache) const {
    check_activations();
    if (cache) {
      require(cache->batch() == args_.batch, "the cache has {} sequences, but the batch is {}",
              cache->batch(), args_.batch);
      for (int64_t b = 0; b < args_.batch; ++b) cache->reserve(b, tokens_of(b).size());
    }
    const attnc_attention_args attention = attention_args(cache);
    const Problem problem(attention);
    problem.check_contents(*layer_.selection_.backend.library);

    layer_.qkv_.apply({args_.x, shape_.d_model}, qkv_, tokens_, workers_);
    if (cache || layer_.rotary_.enabled()) rotate_and_store(cache);
    plan_.run(problem, attention_workspace_);
    layer_.proj_.apply({heads_.data, heads_.stride}, {args_.y, shape_.d_model}, tokens_, workers_);
    if (cache) cache->commit();
  }

 private:
  struct TokenScratch {
    TokenScratch(Arena& arena, const Layer& layer)
        : rotary(arena, layer.rotary_, layer.selection_.backend),
          cache(arena, layer.selection_.backend, layer.shape_.kv_heads, layer.shape_.head_dim) {}

    Rotary::Scratch rotary;
    Cache::Scratch cache;
  };

  RowView<float> take_rows(Arena& arena, int64_t width) const {
    return {arena.take<float>(tokens_, scattering_stride(width)), scattering_stride(width)};
  }

  Range tokens_of(int64_t b) const {
    if (args_.starts) return {args_.starts[b], args_.starts[b + 1]};
    return {b * args_.length, (b + 1) * args_.length};
  }

  int64_t sequence_of(int64_t token) const {
    if (!args_.starts) return token / args_.length;
    return std::upper_bound(args_.starts, args_.starts + args_.batch, token) - args_.starts - 1;
  }

  void check_activations() const {
    check_data(attnc_bhsd(args_.x, ATTNC_F32, 1, 1, tokens_, 1), "x");
    check_data(attnc_bhsd(args_.y, ATTNC_F32, 1, 1, tokens_, 1), "y");
    if (!args_.starts) return;
    check_starts(args_.starts, "starts", args_.batch, tokens_);
    require(args_.starts[0] == 0 && args_.starts[args_.batch] == tokens_,
            "starts runs from {} to {}, but it must run from 0 to the length, {}", args_.starts[0],
            args_.starts[args_.batch], tokens_);
  }

  /// Q, K, V and the output are views of the two products' rows, so nothing is transposed.
  attnc_attention_args attention_args(const Cache* cache) const {
    const auto view = [&](RowView<float> rows, int64_t first_head, int64_t heads) {
      return attnc_tensor{rows.data + (first_head * shape_.head_dim),
                          ATTNC_F32,
                          {args_.starts ? 1 : args_.batch, heads, args_.length, shape_.head_dim},
                          {args_.length * rows.stride, shape_.head_dim, rows.stride, 1}};
    };
    attnc_attention_args attention = {
        .q = view(qkv_, 0, shape_.heads),
        .k = view(qkv_, shape_.heads, shape_.kv_heads),
        .v = view(qkv_, shape_.heads + shape_.kv_heads, shape_.kv_heads),
        .out = view(heads_, 0, shape_.heads),
        .causal = args_.bidirectional == 0 ? 1 : 0,
        .has_scale = layer_.has_scale_ ? 1 : 0,
        .scale = layer_.scale_,
        .mask = args_.mask,
        .params = args_.params,
        .params_size = args_.params_size,
        .sequences = args_.batch,
        .q_starts = args_.starts,
        .kv_starts = args_.starts,
    };
    if (cache) cache->attach(attention);
    return attention;
  }

  void rotate_and_store(const Cache* cache) const {
    const abi::TargetKernels& kernels = *layer_.selection_.backend.kernels;
    const Workers workers =
        workers_.for_work(8.0 * static_cast<double>(tokens_ * shape_.qkv_width()));
    workers.share(tokens_, [&](int64_t thread, Workers::Queue& queue) {
      Arena arena(token_scratch_ + (thread * token_scratch_size_));
      const TokenScratch scratch(arena, layer_);
      queue.drain([&](int64_t token) {
        const int64_t b = sequence_of(token);
        const int64_t position = token - tokens_of(b).begin + (cache ? cache->length(b) : 0);
        if (layer_.rotary_.enabled())
          layer_.rotary_.apply(kernels, scratch.rotary, qkv_[token], position);
        if (cache)
          cache->store(scratch.cache, qkv_[token] + (shape_.heads * shape_.head_dim), b, position);
      });
    });
  }

  const Layer& layer_;
  const LayerShape& shape_;
  const attnc_layer_args& args_;
  int64_t tokens_;
  Workers workers_;
  Plan plan_;
  RowView<float> qkv_, heads_;
  int64_t token_scratch_size_;
  std::byte *token_scratch_, *attention_workspace_;
};

size_t Layer::workspace_size(const attnc_layer_args& args, const Cache* cache) const {
  if (cache) {
    const Selection& theirs = cache->selection();
    require(theirs.backend.kernels == selection_.backend.kernels &&
                cache->kv_heads() == shape_.kv_heads && theirs.signature.dim == shape_.head_dim,
            "the cache was created for a layer with other heads, or other kernels");
  }
  return size_of<Call>(*this, args, cache);
}

void Layer::run(const attnc_layer_args& args, Cache* cache, void* workspace, size_t size) const {
  const size_t needed = workspace_size(args, cache);
  const Buffer own = workspace ? nullptr : allocate(needed);
  if (workspace) require_workspace(workspace, size, needed);
  Arena arena(workspace ? workspace : own.get());
  Call(arena, *this, args, cache).run(cache);
}

}  // namespace attnc::runtime
