#include "runtime/call/layer_shape.h"

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"
#include "runtime/call/problem.h"

namespace attnc::runtime {
namespace {

int64_t checked_kv_heads(const attnc_layer_config& config) {
  const int64_t heads = config.heads;
  const int64_t kv_heads = config.kv_heads == 0 ? heads : config.kv_heads;
  require(heads > 0 && heads <= kMaxHeads, "heads is {}; it must be from 1 to {}", heads,
          kMaxHeads);
  require(kv_heads > 0 && heads % kv_heads == 0,
          "heads is {}, which is not a multiple of the {} kv_heads", heads, kv_heads);
  return kv_heads;
}

}  // namespace

attnc_dtype activation_type(const attnc_layer_args& args) {
  if (args.dtype == ATTNC_NONE) return ATTNC_F32;
  require(is_float(args.dtype), "x is {}, but it must be f32, f16 or bf16", type_name(args.dtype));
  return args.dtype;
}

int64_t token_count(const attnc_layer_args& args) {
  require(
      args.batch >= 0 && args.batch <= kMaxExtent && args.length >= 0 && args.length <= kMaxExtent,
      "batch is {} and length is {}; each must be from 0 to {}", args.batch, args.length,
      kMaxExtent);
  return args.starts ? args.length : args.batch * args.length;
}

LayerShape::LayerShape(const attnc_layer_config& config)
    : map(config, checked_kv_heads(config)),
      d_model(config.qkv_weight.columns),
      head_dim(config.head_dim),
      named_heads(config.heads),
      heads(std::ssize(map.live.heads)),
      kv_heads(std::ssize(map.live.kv_heads)),
      has_scale(config.has_scale != 0),
      scale(config.scale) {
  require(is_present(config.qkv_weight), "qkv_weight is absent");
  require(d_model > 0 && d_model <= kMaxExtent,
          "qkv_weight has {} columns, but d_model must be at least 1", d_model);
  if (head_dim == 0) {
    require(d_model % named_heads == 0, "d_model is {}, which is not divisible by the {} heads",
            d_model, named_heads);
    head_dim = d_model / named_heads;
  }
  require(head_dim > 0 && head_dim <= kMaxExtent, "head_dim is {}; it must be positive", head_dim);
  const int64_t stored = std::ssize(map.stored.heads);
  const int64_t rows = (stored + (2 * std::ssize(map.stored.kv_heads))) * head_dim;
  check_matrix(config.qkv_weight, "qkv_weight", rows, d_model);
  check_matrix(config.proj_weight, "proj_weight", d_model, stored * head_dim);
  if (is_present(config.qkv_bias)) check_matrix(config.qkv_bias, "qkv_bias", 1, rows);
  if (is_present(config.proj_bias)) check_matrix(config.proj_bias, "proj_bias", 1, d_model);
  check_scale(has_scale, scale);
}

attnc_attention_args LayerShape::attention_args(const attnc_layer_args& args, RowView<float> qkv,
                                                RowView<float> out,
                                                const HeadMap::Bundle& bundle) const {
  const auto view = [&](RowView<float> rows, int64_t first, Range some) {
    return attnc_tensor{rows.data + ((first + some.begin) * head_dim),
                        ATTNC_F32,
                        {args.starts ? 1 : args.batch, some.size(), args.length, head_dim},
                        {args.length * rows.stride, head_dim, rows.stride, 1}};
  };
  return {
      .q = view(qkv, 0, bundle.heads),
      .k = view(qkv, heads, bundle.kv_heads),
      .v = view(qkv, heads + kv_heads, bundle.kv_heads),
      .out = view(out, 0, bundle.heads),
      .causal = args.bidirectional == 0 ? 1 : 0,
      .has_scale = has_scale ? 1 : 0,
      .scale = scale,
      .mask = args.mask,
      .params = args.params,
      .params_size = args.params_size,
      .sequences = args.batch,
      .q_starts = args.starts,
      .kv_starts = args.starts,
      .stream = args.stream,
  };
}

}  // namespace attnc::runtime
