#include "runtime/cuda/layer/call.h"

#include "runtime/call/layer/steps.h"

namespace attnc::runtime::cuda {
namespace {

Rows take_rows(Arena& arena, attnc_dtype type, int64_t width, int64_t count) {
  return {address_of(arena.take<std::byte>(count, width * element_size(type))), type, width, count};
}

/// Returns the address of a head's entry in a list of 4-byte values, or 0 if there is no list.
Address entry_of(const DeviceMemory& list, int64_t head) {
  return list.address() == 0 ? 0 : list.address() + (4 * head);
}

}  // namespace

Layer::Call::Call(Arena& arena, const Layer& layer, const attnc_layer_args& args,
                  const Cache* cache)
    : layer_(layer),
      shape_(layer.shape_),
      args_(args),
      cache_(cache),
      x_{address_of(args.x), activation_type(args), shape_.d_model, token_count(args)},
      context_(is_cross() ? Rows{address_of(args.context), x_.type, shape_.context_dim,
                                 args.batch * args.context_length}
                          : x_),
      type_(x_.type == layer.type_ ? x_.type : ATTNC_F32),
      plan_(layer.plan(type_, cache ? cache->k.dtype : type_)),
      projected_(take_projected(arena, places() ? ATTNC_F32 : type_)),
      placed_(places() ? take_projected(arena, type_) : projected_),
      outputs_(take_rows(arena, type_, shape_.q_width(), x_.count)),
      logits_(take_rows(arena, ATTNC_F32, outputs_.stride, layer.logits_ ? x_.count : 0)),
      tokens_(arena.take<abi::cuda::Token>(context_.count)),
      kv_lengths_(arena.take<int32_t>(args.batch)) {
  size_t most = 0;
  for (const auto& [heads, kv_heads] : shape_.map.bundles) {
    const int64_t keys = cache ? cache->capacity() : context_.count;
    most = std::max(
        most, plan_.workspace_size({args.batch, heads.size(), kv_heads.size(), x_.count, keys}));
  }
  attention_ = arena.take<std::byte>(static_cast<int64_t>(most));
}

bool Layer::Call::places() const {
  return cache_ || layer_.turns_.address() != 0 || layer_.q_norm_.address() != 0 ||
         layer_.k_norm_.address() != 0;
}

Layer::Call::Projected Layer::Call::take_projected(Arena& arena, attnc_dtype type) const {
  const int64_t q_width = shape_.q_width();
  const Rows first = take_rows(arena, type, is_cross() ? q_width : shape_.qkv_width(), x_.count);
  return {first, is_cross() ? take_rows(arena, type, shape_.qkv_width() - q_width, context_.count)
                            : first.from(q_width)};
}

Problem Layer::Call::problem_for(const HeadMap::Bundle& bundle) const {
  const auto& [heads, kv_heads] = bundle;
  attnc_attention_args call =
      attention_args(shape_, args_, bundle, placed_.queries, placed_.keys_and_values, outputs_);
  call.alibi_slopes = pointer_to<float>(entry_of(layer_.slopes_, heads.begin));
  call.sinks = pointer_to<float>(entry_of(layer_.sinks_, heads.begin));
  if (cache_) {
    call.k = some_heads(cache_->k, kv_heads);
    call.v = some_heads(cache_->v, kv_heads);
    call.k_scales = some_heads(cache_->k_scales, kv_heads);
    call.v_scales = some_heads(cache_->v_scales, kv_heads);
    call.kv_starts = nullptr;
    call.kv_lengths = kv_lengths_;
  }
  return shape_.problem(call, heads);
}

void Layer::Call::check() const {
  layer_.device_.require_current();
  require_type(layer_.device_.library(), x_.type);
  require(args_.batch > 0 || x_.count == 0, "the batch is 0, but there are {} tokens", x_.count);
  const auto check_rows = [&](const void* data, attnc_dtype type, int64_t count,
                              std::string_view name) {
    const attnc_tensor rows = attnc_bhsd(data, type, 1, 1, count, 1);
    check_data(rows, name);
    require_on_device(rows, name, args_.stream);
  };
  check_rows(args_.x, x_.type, x_.count, "x");
  check_rows(args_.y, x_.type, x_.count, "y");
  if (args_.positions) check_rows(args_.positions, ATTNC_F32, x_.count, "positions");
  require_on_device(args_.starts, "starts", args_.stream);
  if (is_cross()) {
    check_rows(args_.context, x_.type, context_.count, "context");
    require(args_.context || cache_ || x_.count == 0,
            "a cross layer needs a context, or a cache that holds one");
  }
  if (cache_) {
    require(args_.batch == cache_->batch(), "the batch is {}, but the cache has {} sequences",
            args_.batch, cache_->batch());
    require(context_.count <= args_.batch * cache_->rows(),
            "the cache is too small: it has room for {} tokens of each sequence, and the call has "
            "{} for {}",
            cache_->rows(), context_.count, args_.batch);
  }
  for (const HeadMap::Bundle& bundle : shape_.map.bundles) plan_.check_options(problem_for(bundle));
}

void Layer::Call::project_inputs() const {
  const std::vector<Linear>& inputs = layer_.inputs_;
  inputs.front().apply(x_, projected_.queries, args_.stream);
  if (inputs.size() == 1) return;
  inputs[1].apply(context_, projected_.keys_and_values, args_.stream);
  inputs[2].apply(context_, projected_.keys_and_values.from(inputs[1].width()), args_.stream);
}

void Layer::Call::append() const {
  abi::cuda::AppendArgs a = {.starts = is_cross() ? 0 : address_of(args_.starts),
                             .positions = address_of(args_.positions),
                             .tokens = address_of(tokens_),
                             .batch = i32(args_.batch),
                             .length = i32(is_cross() ? args_.context_length : args_.length),
                             .capacity = kMaxExtent,
                             .window = -1,
                             .replaces = args_.context ? 1 : 0,
                             .least = is_cross() && !args_.context ? 1 : 0,
                             .most = kMaxExtent,
                             .usual_positions = layer_.usual_positions_};
  if (cache_) {
    a.held = cache_->held();
    a.kv_lengths = address_of(kv_lengths_);
    a.capacity = i32(cache_->rows());
    a.window = i32(cache_->window());
    // A ring may hold more tokens than a mask has columns for.
    if (args_.mask.shape[kColumn] > 1) a.most = i32(args_.mask.shape[kColumn]);
  }
  layer_.append_.launch({args_.batch}, args_.stream, a);
}

void Layer::Call::place() const {
  if (!places()) return;
  using Part = abi::cuda::PlaceArgs::Part;
  const int64_t dim = shape_.head_dim;
  const int32_t rotates = layer_.placing_.pairs > 0 ? 1 : 0;
  const auto part = [&](const Rows& from, const Rows& to, int64_t heads, Address gains,
                        int32_t turns) {
    return Part{.to = {to.data, 0, dim * element_size(to.type), to.pitch()},
                .from = from.data,
                .gains = gains,
                .heads = i32(heads),
                .type = kernel_type(to.type),
                .rotates = turns};
  };
  const int64_t keys = shape_.kv_heads * dim;
  const Rows& from = projected_.keys_and_values;
  const Rows& to = placed_.keys_and_values;
  const Part q =
      part(projected_.queries, placed_.queries, shape_.heads, layer_.q_norm_.address(), rotates);
  Part k = part(from, to, shape_.kv_heads, layer_.k_norm_.address(), rotates);
  Part v = part(from.from(keys), to.from(keys), shape_.kv_heads, 0, 0);
  const auto redirect = [](Part& p, const attnc_tensor& rows, const attnc_tensor& scales) {
    p.to = view_of(rows);
    p.scales = view_of(scales);
    p.type = kernel_type(rows.dtype);
    p.in_cache = 1;
  };
  if (cache_) {
    redirect(k, cache_->k, cache_->k_scales);
    redirect(v, cache_->v, cache_->v_scales);
  }

  const auto launch = [&](const std::array<Part, 3>& parts, const Rows& rows, bool appended) {
    abi::cuda::PlaceArgs a = layer_.placing_;
    a.parts = parts;
    a.tokens = appended ? address_of(tokens_) : 0;
    a.from_row = rows.pitch();
    a.index_mask = cache_ && cache_->window() >= 0 ? i32(cache_->rows() - 1) : INT32_MAX;
    const int64_t pieces = ceil_div(shape_.heads, layer_.place_.kernel->columns);
    if (rows.count > 0 && pieces > 0)
      layer_.place_.launch({rows.count, 3 * pieces}, args_.stream, a);
  };
  const bool appends = cache_ || rotates != 0;
  if (appends) append();
  if (is_cross()) launch({q}, projected_.queries, false);
  launch({is_cross() ? Part{} : q, k, v}, from, appends);
}

void Layer::Call::attend(const HeadMap::Bundle& bundle) const {
  const InLayer extras = {entry_of(layer_.head_names_, bundle.heads.begin),
                          cache_ && cache_->window() >= 0 ? cache_->rows() : 0};
  plan_.run(problem_for(bundle), attention_, &extras);
}

void Layer::Call::apply_gates() const {
  if (outputs_.stride == 0 || (!layer_.logits_ && layer_.gates_.address() == 0)) return;
  if (layer_.logits_) layer_.logits_->apply(x_, logits_, args_.stream);
  layer_.gate_.launch(
      {x_.count}, args_.stream,
      abi::cuda::GateArgs{outputs_.data, layer_.gates_.address(), layer_.logits_ ? logits_.data : 0,
                          kernel_type(type_), i32(shape_.head_dim), i32(outputs_.stride)});
}

void Layer::Call::project_output() const {
  layer_.proj_.apply(outputs_, {address_of(args_.y), x_.type, x_.stride, x_.count}, args_.stream);
}

}  // namespace attnc::runtime::cuda
