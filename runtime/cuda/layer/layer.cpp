#include "runtime/cuda/layer/layer.h"

#include <cmath>
#include <numbers>

#include "runtime/call/layer/frequencies.h"
#include "runtime/call/layer/steps.h"
#include "runtime/cuda/layer/call.h"

namespace attnc::runtime::cuda {
namespace {

LayerShape offered_shape(const attnc_layer_config& config) {
  if (is_present(config.kv_down_weight))
    unsupported("a latent layer is not offered on CUDA; use a CPU target");
  const auto refuse = [](bool is_set, std::string_view name) {
    if (is_set) unsupported("a layer's {} is not offered on CUDA; use a CPU target", name);
  };
  refuse(config.v_norm, "v_norm");
  refuse(config.norm_across_heads, "norm_across_heads");
  refuse(config.distance_bias, "distance_bias");
  refuse(config.borrows_cache, "borrows_cache");
  return LayerShape(config);
}

/// Returns an angle in 2^-64 turns.
uint64_t in_turns(double radians) {
  const double turns = radians / (2 * std::numbers::pi);
  return static_cast<uint64_t>(std::ldexp(turns - std::floor(turns), 63)) * 2;
}

}  // namespace

Layer::Layer(const Device& device, const attnc_layer_config& config)
    : device_(device),
      shape_(offered_shape(config)),
      proj_(device, config, shape_, Role::proj),
      type_(proj_.type()),
      head_names_(table_of(shape_.map.live.heads, shape_.named_heads)),
      slopes_(shape_.alibi_slopes()),
      sinks_(shape_.sinks()),
      append_(device.load(device.kernels().append)),
      place_(device.load(device.kernels().place)),
      gate_(device.load(device.kernels().gate)) {
  for (const Role role : {Role::qkv, Role::q, Role::k, Role::v}) {
    if (shape_.has(role)) inputs_.emplace_back(device, config, shape_, role);
  }
  if (shape_.has(Role::gate)) logits_.emplace(device, config, shape_, Role::gate);
  if (inputs_.front().type() != type_ || (logits_ && logits_->type() != type_)) type_ = ATTNC_F32;
  if (std::ranges::any_of(shape_.map.gates, [](float gate) { return gate != 1; }))
    gates_ = DeviceMemory(shape_.map.gates);
  // A graph cannot capture the loading of kernels.
  for (const attnc_dtype type : {attnc_dtype{ATTNC_F32}, type_}) plan(type, type);
  take_head_steps(config);
}

void Layer::take_head_steps(const attnc_layer_config& config) {
  const int64_t dim = shape_.head_dim;
  const Frequencies frequencies(config, dim);
  placing_ = {.dim = i32(dim),
              .pairs = i32(frequencies.pairs()),
              .interleaved = config.rotary == ATTNC_ROTARY_INTERLEAVED ? 1 : 0,
              .magnitude = static_cast<float>(frequencies.magnitude())};
  const auto gains_of = [&](const float* gains, std::string_view name) {
    placing_.epsilon = checked_norm(gains, name, dim, config.norm_epsilon);
    return gains ? DeviceMemory(std::vector(gains, gains + dim)) : DeviceMemory();
  };
  q_norm_ = gains_of(config.q_norm, "q_norm");
  k_norm_ = gains_of(config.k_norm, "k_norm");

  std::vector<uint64_t> turns;
  for (const int64_t length : {int64_t{0}, INT64_MAX})
    std::ranges::transform(frequencies.at(length), std::back_inserter(turns), in_turns);
  turns_ = DeviceMemory(turns);
  placing_.turns = turns_.address();
  if (frequencies.depend_on_length())
    usual_positions_ = i32(std::min<int64_t>(frequencies.original_length(), INT32_MAX));
}

std::string Layer::describe() const {
  const bool cores =
      type_ != ATTNC_F32 && inputs_.front().has_tensor_cores() && proj_.has_tensor_cores();
  return fmt::format(
      "{}; projections {}", plan(type_, type_).describe(),
      cores ? fmt::format("on tensor cores if x is {}", type_name(type_)) : "in f32");
}

Cache Layer::make_cache(int64_t batch, int64_t capacity, attnc_dtype type) const {
  device_.require_current();
  check_cache_type(type, "the cache", shape_.head_dim);
  plan(type_, type);
  return {device_, shape_, batch, capacity, type};
}

size_t Layer::workspace_size(const attnc_layer_args& args, const Cache* cache) const {
  shape_.check(args);
  if (args.paged_cache || args.sequences)
    unsupported("a paged cache is not offered on CUDA; use the layer's own, or a CPU target");
  if (args.padding || is_present(args.rotary_cos) || is_present(args.rotary_sin))
    unsupported("padding and rotary_cos are not offered on CUDA; use starts and positions");
  if (args.contributions || args.statistics)
    unsupported(
        "the heads' contributions and statistics are not offered on CUDA; use a CPU target");
  if (std::max(token_count(args), args.batch * args.context_length) > kMaxExtent)
    unsupported("a layer on CUDA takes at most {} tokens", kMaxExtent);
  return size_of<Call>(*this, args, cache);
}

void Layer::run(const attnc_layer_args& args, const Cache* cache, void* workspace,
                size_t size) const {
  const size_t needed = workspace_size(args, cache);
  const auto use = [&](void* memory) {
    Arena arena(memory);
    const Call call(arena, *this, args, cache);
    call.check();
    if (args.batch > 0) take_steps(shape_, args, call);
  };
  if (workspace) {
    require_workspace(workspace, size, needed);
    require_on_device(workspace, "the workspace", args.stream);
  }
  workspace ? use(workspace) : with_workspace(needed, args.stream, use);
}

}  // namespace attnc::runtime::cuda
