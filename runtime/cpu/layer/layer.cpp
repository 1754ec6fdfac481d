#include "runtime/cpu/layer/layer.h"

#include <algorithm>
#include <span>

#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/base/tensor.h"
#include "runtime/call/layer/cache_checks.h"
#include "runtime/call/layer/steps.h"
#include "runtime/call/target.h"
#include "runtime/cpu/inspect/statistics.h"

namespace attnc::runtime {
namespace {

bool has_same_rows(const CacheStorage::Sizes& a, const CacheStorage::Sizes& b) {
  return a.heads == b.heads && a.dim == b.dim && a.value_dim == b.value_dim && a.latent == b.latent;
}

}  // namespace

Layer::Layer(const Backend& backend, const attnc_layer_config& config)
    : shape_(config),
      selection_(backend, {ATTNC_F32, ATTNC_F32, shape_.head_dim, shape_.value_dim}),
      heads_(make_heads(config)),
      proj_(backend, config, {shape_.slice(Role::proj, shape_.map.live)}) {
  if (shape_.has(Role::gate))
    gate_.emplace(backend, config, std::vector{shape_.slice(Role::gate, shape_.map.live)});
}

Layer::Heads Layer::make_heads(const attnc_layer_config& config) const {
  const Backend& backend = selection_.backend;
  if (shape_.kind == LayerShape::Kind::latent) return LatentAttention(backend, config, shape_);
  return OrdinaryAttention(backend, config, shape_);
}

CacheStorage::Sizes Layer::cache_sizes() const {
  if (shape_.kind == LayerShape::Kind::latent)
    return {
        .heads = 1, .dim = shape_.rank + shape_.shared, .value_dim = shape_.rank, .latent = true};
  return {.heads = shape_.kv_heads, .dim = shape_.head_dim, .value_dim = shape_.head_dim};
}

Cache Layer::make_cache(int64_t batch, int64_t capacity, attnc_dtype type) const {
  CacheStorage::Sizes sizes = cache_sizes();
  sizes.type = type;
  sizes.slots = batch;
  sizes.rows = capacity;
  choose_head(*selection_.backend.library, {ATTNC_F32, ATTNC_F32, sizes.dim, sizes.value_dim});
  return {selection_.backend, sizes, sizes.latent ? std::vector{0} : shape_.map.live.kv_heads,
          shape_.window};
}

void Layer::check(const Cache& cache) const {
  const bool latent = shape_.kind == LayerShape::Kind::latent;
  require(cache.kernels() == selection_.backend.kernels &&
              (latent || cache.heads() == shape_.map.live.kv_heads) &&
              has_same_rows(cache.storage().sizes(), cache_sizes()),
          "the cache was created for a layer with other heads or gates, or other kernels");
  check_cache_window(cache.window(), shape_.window);
}

void Layer::check(const PagedCache& cache) const {
  if (shape_.kind == LayerShape::Kind::cross)
    unsupported("a cross layer keeps its context in a cache of its own, not in a paged one");
  const CacheStorage::Sizes& s = cache.storage().sizes();
  const CacheStorage::Sizes mine = cache_sizes();
  require(!s.latent || mine.latent,
          "the paged cache is latent, but this layer has values of its own");
  require(!cache.has_window() || shape_.window >= 0,
          "the paged cache has a window, but this layer sees every earlier key");
  require(s.latent || !mine.latent, "the layer is latent, but the paged cache is not");
  require(has_same_rows(s, mine),
          "the paged cache has {} key heads with dimensions {} and {}, but the layer runs {} with "
          "dimensions {} and {}",
          s.heads, s.dim, s.value_dim, mine.heads, mine.dim, mine.value_dim);
}

// A call's length is unknown here, so this is for many tokens.
std::string Layer::describe() const {
  const auto with = [&](attnc_dtype x) {
    return selection_.in(permitted_for(selection_.backend, shape_, x));
  };
  const Selection for_f32 = with(ATTNC_F32);
  const Arithmetic for_bf16 = with(ATTNC_BF16).prefill->arithmetic;
  const Arithmetic projected = proj_.fastest(for_f32.permitted);
  return fmt::format("{}{}, {} projection schedule{}", for_f32.describe(*for_f32.prefill),
                     for_bf16 == for_f32.prefill->arithmetic ? "" : " (bf16 if x is)",
                     proj_.tuned(projected) ? "tuned" : "default",
                     projected == Arithmetic::f32 ? "" : fmt::format(" in {}", name_of(projected)));
}

void Layer::read_weights(const attnc_unpacked_weights& out) const {
  attnc_layer_config outputs{};
  for (const MatrixField& field : kMatrixFields) {
    const attnc_tensor& t = out.*field.unpacked;
    if (!is_present(t)) continue;
    require(shape_.has(field.role), "{} is asked for, but the layer has none", field.name);
    const attnc_matrix m = shape_.layout_of(field);
    check_output(t, field.name, m.dtype, {1, 1, m.rows, m.columns});
    check_data(t, field.name);
    outputs.*field.given = {t.data, t.dtype, m.rows, m.columns, t.strides[kRow], 1};
  }
  for (const MatrixField& field : kMatrixFields) {
    const attnc_tensor& t = out.*field.unpacked;
    if (is_present(t)) zero_rows(t, 0, 0, {0, t.shape[kRow]});
  }
  std::visit([&](const auto& heads) { heads.unpack(outputs); }, heads_);
  if (gate_) gate_->unpack(outputs);
  proj_.unpack(outputs);
}

/// One run, and the workspace that it carves.
template <class Kind>
class Layer::Call {
 public:
  Call(Arena& arena, const Layer& layer, const attnc_layer_args& args, GrowingCache* cache)
      : layer_(layer),
        shape_(layer.shape_),
        args_(args),
        padding_(arena, shape_, args),
        run_(arena, layer.selection_.backend, shape_, padding_, cache),
        width_(shape_.heads * shape_.value_dim),
        output_(Run::take_rows(arena, run_.type == ATTNC_F32 ? 0 : run_.tokens, shape_.d_model)),
        logits_(Run::take_rows(arena, layer.gate_ ? run_.tokens : 0, width_)),
        heads_(Run::take_rows(arena, run_.tokens, width_)),
        attention_(arena, std::get<Kind>(layer.heads_), run_, heads_) {}

  void run() {
    refuse_stream(args_.stream);
    check_activations();
    if (run_.cache) reserve(*run_.cache);
    attention_.check();
    if (args_.statistics) {
      check_statistics(run_.statistics.emplace(checked_struct(args_.statistics, "statistics")),
                       attnc_bhsd(nullptr, ATTNC_F32, args_.starts ? 1 : args_.batch,
                                  shape_.named_heads, args_.length, 1));
      fill_with_nan(*run_.statistics);
    }
    const auto compute = [&] {
      padding_.gather(run_.executor);
      take_steps(shape_, run_.args, *this);
      padding_.scatter(run_.executor);
    };
    run_.cache ? run_.cache->fill(compute) : compute();
  }

  void project_inputs() const { attention_.project_inputs(); }
  void place() const { attention_.place(); }
  void attend(const HeadMap::Bundle& bundle) const { attention_.attend(bundle); }

  void apply_gates() const {
    if (layer_.gate_) apply_output_gate(*layer_.gate_);
    apply_head_gates();
  }

  void project_output() const {
    run_.project(layer_.proj_, {heads_.data, ATTNC_F32, heads_.stride, width_},
                 run_.type == ATTNC_F32 ? RowView<float>{run_.args.y, shape_.d_model} : output_);
    if (run_.type != ATTNC_F32)
      run_.activations.narrow(output_, {run_.args.y, run_.type, shape_.d_model, shape_.d_model});
    if (args_.contributions) write_contributions();
  }

 private:
  void check_activations() const {
    if (run_.type != ATTNC_F32) require_type(*run_.backend.library, run_.type);
    check_data(attnc_bhsd(args_.x, run_.type, 1, 1, token_count(args_), 1), "x");
    check_data(attnc_bhsd(args_.y, run_.type, 1, 1, token_count(args_), 1), "y");
    if (!args_.starts) return;
    check_starts(args_.starts, "starts", args_.batch, run_.tokens);
    require(args_.starts[0] == 0 && args_.starts[args_.batch] == run_.tokens,
            "starts runs from {} to {}, but it must run from 0 to the length, {}", args_.starts[0],
            args_.starts[args_.batch], run_.tokens);
  }

  void reserve(GrowingCache& cache) const {
    cache.reserve(run_.sources);
    const bool counts_keys = is_present(args_.mask) || args_.statistics ||
                             run_.backend.library->has_score || run_.backend.kernels->classify;
    require(!counts_keys || !cache.has_slid(),
            "the cache is full, and a mask, statistics or a spec's expressions need each key to "
            "keep its place; create one with room for every token, or use a paged cache");
  }

  Range columns_of(int64_t head) const {
    return {head * shape_.value_dim, (head + 1) * shape_.value_dim};
  }

  void apply_output_gate(const Linear& gate) const {
    const abi::TargetKernels& kernels = *run_.backend.kernels;
    run_.project(gate, run_.x(), logits_);
    run_.for_each_token(run_.batch, width_, [&](const Run::Token& token) {
      call(kernels.gate,
           {heads_[token.row], logits_[token.row], i32(ceil_div(width_, kernels.lanes))});
    });
  }

  void apply_head_gates() const {
    for (int64_t head = 0; head < shape_.heads; ++head) {
      const float gate = shape_.map.gates[head];
      for (int64_t token = 0; gate != 1 && token < run_.tokens; ++token) {
        for (float& value : std::span(heads_[token] + columns_of(head).begin, shape_.value_dim))
          value *= gate;
      }
    }
  }

  void write_contributions() const {
    const int64_t stride = shape_.named_heads * shape_.d_model;
    if (shape_.heads < shape_.named_heads)
      std::fill_n(args_.contributions, run_.tokens * stride, 0.0f);
    for (int64_t head = 0; head < shape_.heads; ++head) {
      layer_.proj_.apply_part(
          {heads_.data, heads_.stride}, columns_of(head),
          {args_.contributions + (shape_.map.live.heads[head] * shape_.d_model), stride},
          run_.tokens, run_.executor);
      // The next head may begin in the middle of a pair of weights, and then reads this column too.
      for (int64_t token = 0; token < run_.tokens; ++token)
        heads_[token][columns_of(head).last()] = 0;
    }
  }

  const Layer& layer_;
  const LayerShape& shape_;
  const attnc_layer_args& args_;
  Padding padding_;
  Run run_;
  int64_t width_;
  RowView<float> output_;  // before it is narrowed to y
  RowView<float> logits_, heads_;
  Kind::Call attention_;
};

size_t Layer::workspace_size(const attnc_layer_args& args, GrowingCache* cache) const {
  shape_.check(args);
  return std::visit(
      [&]<class Kind>(const Kind&) { return size_of<Call<Kind>>(*this, args, cache); }, heads_);
}

void Layer::run(const attnc_layer_args& args, GrowingCache* cache, void* workspace,
                size_t size) const {
  const size_t needed = workspace_size(args, cache);
  const Buffer own = workspace ? nullptr : allocate(needed);
  if (workspace) require_workspace(workspace, size, needed);
  Arena arena(workspace ? workspace : own.get());
  std::visit([&]<class Kind>(const Kind&) { Call<Kind>(arena, *this, args, cache).run(); }, heads_);
}

}  // namespace attnc::runtime
