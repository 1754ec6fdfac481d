#include "tools/reference/layer.h"

#include <cmath>
#include <complex>
#include <vector>

#include "tools/reference/elements.h"

namespace attnc::reference {
namespace {

std::vector<double> linear(const double* input, const attnc_matrix& weight,
                           const attnc_matrix& bias) {
  std::vector<double> output(weight.rows);
  for (int64_t x = 0; x < weight.rows; ++x) {
    if (bias.data) output[x] = load(bias.data, bias.dtype, x * bias.column_stride);
    for (int64_t d = 0; d < weight.columns; ++d) {
      output[x] += input[d] * load(weight.data, weight.dtype,
                                   (x * weight.row_stride) + (d * weight.column_stride));
    }
  }
  return output;
}

void rotate(const attnc_layer_config& config, double* head, int64_t head_dim, int64_t position) {
  const int64_t pairs = (config.rotary_dim == 0 ? head_dim : config.rotary_dim) / 2;
  const double base = config.rotary_base == 0 ? 10000 : config.rotary_base;
  for (int64_t i = 0; i < pairs; ++i) {
    const bool halves = config.rotary == ATTNC_ROTARY_HALVES;
    double& real = head[halves ? i : 2 * i];
    double& imaginary = head[halves ? i + pairs : (2 * i) + 1];
    const double frequency =
        config.rotary_frequencies
            ? config.rotary_frequencies[i]
            : std::pow(base, -static_cast<double>(i) / static_cast<double>(pairs));
    const auto turned =
        std::complex(real, imaginary) * std::polar(1.0, frequency * static_cast<double>(position));
    real = turned.real();
    imaginary = turned.imag();
  }
}

std::vector<double> gated_heads(const attnc_layer_config& config,
                                const attnc_attention_args& attention, const dsl::Spec& spec,
                                int64_t b, int64_t i) {
  std::vector<double> heads;
  for (int64_t h = 0; h < config.heads; ++h) {
    const double gate = config.gates ? config.gates[h] : 1;
    if (gate == 0) {  // A head with a gate of 0 reads nothing, not even the mask.
      heads.resize(heads.size() + attention.v.shape[3]);
      continue;
    }
    const Row row = attend(attention, spec, b, h, i);
    for (const double value : row.output) heads.push_back(gate * value);
  }
  return heads;
}

}  // namespace

Distance compare_layer(const attnc_layer_config& config, const attnc_layer_args& args,
                       const dsl::Spec& spec) {
  const int64_t d_model = config.qkv_weight.columns;
  const int64_t width = config.qkv_weight.rows;
  const int64_t kv_heads = config.kv_heads == 0 ? config.heads : config.kv_heads;
  const int64_t dim = config.proj_weight.columns / config.heads;
  const attnc_dtype type = args.dtype == ATTNC_NONE ? attnc_dtype{ATTNC_F32} : args.dtype;
  Distance distance;
  for (int64_t b = 0; b < args.batch; ++b) {
    const int64_t first = args.starts ? args.starts[b] : b * args.length;
    const int64_t length = args.starts ? args.starts[b + 1] - first : args.length;
    std::vector<float> qkv;
    for (int64_t i = 0; i < length; ++i) {
      std::vector<double> input(d_model);
      for (int64_t x = 0; x < d_model; ++x)
        input[x] = load(args.x, type, ((first + i) * d_model) + x);
      std::vector<double> row = linear(input.data(), config.qkv_weight, config.qkv_bias);
      for (int64_t h = 0; config.rotary != ATTNC_ROTARY_NONE && h < config.heads + kv_heads; ++h)
        rotate(config, &row[h * dim], dim, i);
      qkv.insert(qkv.end(), row.begin(), row.end());
    }
    const auto view = [&](int64_t first_head, int64_t heads) {
      return attnc_tensor{qkv.data() + (first_head * dim),
                          ATTNC_F32,
                          {args.batch, heads, length, dim},
                          {0, dim, width, 1}};
    };
    const attnc_attention_args attention = {
        .q = view(0, config.heads),
        .k = view(config.heads, kv_heads),
        .v = view(config.heads + kv_heads, kv_heads),
        .causal = args.bidirectional == 0 ? 1 : 0,
        .has_scale = config.has_scale,
        .scale = config.scale,
        .mask = args.mask,
        .params = args.params,
    };
    for (int64_t i = 0; i < length; ++i) {
      const std::vector<double> heads = gated_heads(config, attention, spec, b, i);
      const std::vector<double> y = linear(heads.data(), config.proj_weight, config.proj_bias);
      for (int64_t x = 0; x < d_model; ++x)
        distance.add(load(args.y, type, ((first + i) * d_model) + x), y[x]);
    }
  }
  return distance;
}

}  // namespace attnc::reference
