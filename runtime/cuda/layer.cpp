#include "runtime/cuda/layer.h"

#include "runtime/base/tensor.h"

namespace attnc::runtime::cuda {
namespace {

/// Returns a projection's arguments, with the input, the output and the row count still unset.
abi::cuda::ProjectArgs product_of(const Device& device, const attnc_matrix& weight,
                                  const attnc_matrix& bias, std::string_view name) {
  require_type(device.library(), weight.dtype);
  require_on_device(weight.data, fmt::format("{}_weight", name));
  require_on_device(bias.data, fmt::format("{}_bias", name));
  return {.weight = address_of(weight.data),
          .bias = address_of(bias.data),
          .weight_row = weight.row_stride * element_size(weight.dtype),
          .weight_column = weight.column_stride * element_size(weight.dtype),
          .bias_column = bias.column_stride * element_size(bias.dtype),
          .weight_type = kernel_type(weight.dtype),
          .bias_type = bias.data ? kernel_type(bias.dtype) : abi::kF32,
          .depth = i32(weight.columns),
          .width = i32(weight.rows)};
}

LayerShape offered_shape(const attnc_layer_config& c) {
  const auto refuse = [](bool wanted, std::string_view what) {
    if (wanted) unsupported("{} not offered on CUDA; use a CPU target", what);
  };
  refuse(c.gates || c.kept_heads, "gates and pruned heads are");
  refuse(c.rotary != ATTNC_ROTARY_NONE || c.rotary_base != 0 || c.rotary_dim != 0 ||
             c.rotary_frequencies || c.rotary_scaling,
         "a layer's rotary embedding is");
  refuse(c.cross != 0, "a cross layer is");
  refuse(is_present(c.kv_down_weight), "a latent layer is");
  refuse(is_present(c.q_weight), "separate q, k and v weights are");
  refuse(is_present(c.gate_weight), "a layer's output gate is");
  refuse(c.q_norm || c.k_norm, "a layer's normalisation is");
  refuse(c.alibi_slopes || c.sinks, "a layer's alibi_slopes and sinks are");
  return LayerShape(c);
}

}  // namespace

void refuse_cache() {
  unsupported(
      "a layer's cache is not offered on CUDA; keep keys and values in your own tensors or "
      "pages, and call attention on them");
}

struct Layer::Activations {
  Activations(Arena& arena, const Layer& layer, const attnc_layer_args& args)
      : tokens(token_count(args)),
        qkv(take(arena, layer.shape_.qkv_width())),
        heads(take(arena, layer.proj_.depth)),
        attention(arena.take<std::byte>(static_cast<int64_t>(layer.plan_.workspace_size(
            {args.batch, layer.shape_.heads, layer.shape_.kv_heads, tokens, tokens})))) {}

  RowView<float> take(Arena& arena, int64_t width) const {
    return {arena.take<float>(tokens, width), width};
  }

  int64_t tokens;
  RowView<float> qkv, heads;
  std::byte* attention;
};

Layer::Layer(const Device& device, const attnc_layer_config& config)
    : shape_(offered_shape(config)),
      plan_(device, {ATTNC_F32, ATTNC_F32, shape_.head_dim, shape_.head_dim}, {}),
      project_(device.load(device.kernels().project)),
      qkv_(product_of(device, config.qkv_weight, config.qkv_bias, "qkv")),
      proj_(product_of(device, config.proj_weight, config.proj_bias, "proj")) {}

size_t Layer::workspace_size(const attnc_layer_args& args) const {
  shape_.check(args);
  if (args.cache || args.paged_cache || args.sequences) refuse_cache();
  if (args.contributions || args.statistics)
    unsupported(
        "the heads' contributions and statistics are not offered on CUDA; use a CPU target");
  const int64_t tokens = token_count(args);
  if (tokens > kMaxExtent) unsupported("a layer on CUDA takes at most {} tokens", kMaxExtent);
  return size_of<Activations>(*this, args);
}

void Layer::project(abi::cuda::ProjectArgs args, const float* input, const float* output,
                    int64_t rows, Handle stream) const {
  args.input = address_of(input);
  args.output = address_of(output);
  args.rows = i32(rows);
  const abi::cuda::Kernel& kernel = *project_.kernel;
  project_.launch({ceil_div(rows, kernel.rows), ceil_div(args.width, kernel.columns)}, stream,
                  args);
}

void Layer::run(const attnc_layer_args& args, void* workspace, size_t size) const {
  const size_t needed = workspace_size(args);
  const int64_t tokens = token_count(args);
  if (activation_type(args) != ATTNC_F32)
    unsupported("a layer on CUDA takes only f32 x and y, but x is {}", type_name(args.dtype));
  if (tokens == 0) return;
  require(args.batch > 0, "the batch is 0, but there are {} tokens", tokens);
  for (const auto& [pointer, name] : {std::pair{args.x, "x"}, {args.y, "y"}}) {
    check_data(attnc_bhsd(pointer, ATTNC_F32, 1, 1, tokens, 1), name);
    require_on_device(pointer, name, args.stream);
  }
  const auto use = [&](void* memory) {
    Arena arena(memory);
    const Activations a(arena, *this, args);
    const attnc_attention_args attention =
        shape_.attention_args(args, a.qkv, a.heads, shape_.map.bundles.front());
    const Problem problem(attention);
    plan_.check_options(problem);
    project(qkv_, args.x, a.qkv.data, tokens, args.stream);
    plan_.run(problem, a.attention, true);
    project(proj_, a.heads.data, args.y, tokens, args.stream);
  };
  if (workspace) {
    require_workspace(workspace, size, needed);
    require_on_device(workspace, "the workspace", args.stream);
  }
  workspace ? use(workspace) : with_workspace(needed, args.stream, use);
}

}  // namespace attnc::runtime::cuda
