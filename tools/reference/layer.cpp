#include "tools/reference/layer.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <optional>
#include <span>
#include <vector>

#include "tools/reference/elements.h"
#include "tools/reference/head.h"

namespace attnc::reference {
namespace {

using Vector = std::vector<double>;

Vector linear(const double* input, const attnc_matrix& weight, const attnc_matrix& bias) {
  Vector output(weight.rows);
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
  if (config.rotary == ATTNC_ROTARY_NONE) return;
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

void normalise(const attnc_layer_config& config, std::span<double> values, const float* gains) {
  if (!gains) return;
  double squares = 0;
  for (const double value : values) squares += value * value;
  const double epsilon = config.norm_epsilon == 0 ? 1e-6 : config.norm_epsilon;
  const double root = std::sqrt((squares / static_cast<double>(values.size())) + epsilon);
  for (size_t x = 0; x < values.size(); ++x) values[x] *= gains[x] / root;
}

Vector row_of(const void* data, attnc_dtype type, int64_t row, int64_t width) {
  Vector values(width);
  for (int64_t x = 0; x < width; ++x) values[x] = load(data, type, (row * width) + x);
  return values;
}

/// The heads of one sequence, as [length, heads, dim].
class Heads {
 public:
  explicit Heads(const attnc_layer_config& config)
      : c_(config),
        kv_heads_(c_.kv_heads == 0 ? c_.heads : c_.kv_heads),
        value_dim_(c_.proj_weight.columns / c_.heads),
        dim_(c_.kv_up_weight.data ? c_.head_dim : value_dim_) {}

  /// `source` is what the keys and values come from. Either may be empty.
  void add(const Vector& x, const Vector& source, int64_t position) {
    if (c_.kv_up_weight.data) {
      add_latent(x, position);
    } else if (c_.qkv_weight.data) {
      const Vector all = linear(x.data(), c_.qkv_weight, c_.qkv_bias);
      const auto keys = all.begin() + (c_.heads * dim_);
      add_heads(q_, {all.begin(), keys}, c_.q_norm, position);
      add_heads(k_, {keys, keys + (kv_heads_ * dim_)}, c_.k_norm, position);
      add_heads(v_, {keys + (kv_heads_ * dim_), all.end()}, c_.v_norm, {});
    } else {
      if (!x.empty()) add_heads(q_, linear(x.data(), c_.q_weight, c_.q_bias), c_.q_norm, position);
      if (source.empty()) return;
      add_heads(k_, linear(source.data(), c_.k_weight, c_.k_bias), c_.k_norm, position);
      add_heads(v_, linear(source.data(), c_.v_weight, c_.v_bias), c_.v_norm, {});
    }
  }

  /// Every entry of the batch is this sequence.
  attnc_attention_args call(const attnc_layer_args& args, int64_t b) {
    const auto view = [&](std::vector<float>& values, int64_t heads, int64_t dim) {
      return attnc_tensor{values.data(),
                          ATTNC_F32,
                          {args.batch, heads, std::ssize(values) / (heads * dim), dim},
                          {0, dim, heads * dim, 1}};
    };
    attnc_attention_args a = {
        .q = view(q_, c_.heads, dim_),
        .k = view(k_, kv_heads_, dim_),
        .v = view(v_, kv_heads_, value_dim_),
        .causal = args.causal || !(args.bidirectional || c_.bidirectional || c_.cross) ? 1 : 0,
        .has_scale = c_.has_scale,
        .scale = c_.scale,
        .mask = args.mask,
        .params = args.params,
    };
    a.has_window = c_.has_window;
    a.window_left = c_.window_left;
    a.window_right = c_.window_right;
    a.softcap = c_.softcap;
    a.alibi_slopes = c_.alibi_slopes;
    a.sinks = c_.sinks;
    if (c_.distance_bias) a.mask = with_distances(a, b);
    return a;
  }

 private:
  /// Returns the mask of sequence `b`, plus the bias of each pair's distance.
  attnc_tensor with_distances(const attnc_attention_args& a, int64_t b) {
    const int64_t length = a.q.shape[2];
    const int64_t reach = c_.distance_count / 2;
    for (int64_t h = 0; h < c_.heads; ++h) {
      const float* const middle = c_.distance_bias + (h * c_.distance_count) + reach;
      for (int64_t i = 0; i < length; ++i) {
        for (int64_t j = 0; j < length; ++j) {
          mask_.push_back(static_cast<float>(Head(a, b, h).bias(i, j)) +
                          middle[std::clamp(j - i, -reach, reach)]);
        }
      }
    }
    return attnc_bhsd(mask_.data(), ATTNC_F32, 1, c_.heads, length, length);
  }

  /// Heads without a position do not turn.
  void add_heads(std::vector<float>& to, Vector heads, const float* gains,
                 std::optional<int64_t> position) const {
    if (c_.norm_across_heads) normalise(c_, heads, gains);
    for (int64_t first = 0; first < std::ssize(heads); first += dim_) {
      if (!c_.norm_across_heads) normalise(c_, std::span(heads).subspan(first, dim_), gains);
      if (position) rotate(c_, &heads[first], dim_, *position);
    }
    to.insert(to.end(), heads.begin(), heads.end());
  }

  void add_latent(const Vector& x, int64_t position) {
    const int64_t rank = c_.kv_up_weight.columns;
    const int64_t shared = c_.kv_down_weight.rows - rank;
    const int64_t own = dim_ - shared;
    Vector low = c_.q_down_weight.data ? linear(x.data(), c_.q_down_weight, c_.q_down_bias) : x;
    normalise(c_, low, c_.q_down_norm);
    Vector queries = linear(low.data(), c_.q_weight, c_.q_bias);
    Vector latent = linear(x.data(), c_.kv_down_weight, c_.kv_down_bias);
    normalise(c_, std::span(latent).first(rank), c_.kv_down_norm);
    rotate(c_, latent.data() + rank, shared, position);
    const Vector both = linear(latent.data(), c_.kv_up_weight, {});
    for (int64_t h = 0; h < c_.heads; ++h) {
      rotate(c_, queries.data() + (h * dim_) + own, shared, position);
      const auto key = both.begin() + (h * (own + value_dim_));
      k_.insert(k_.end(), key, key + own);
      k_.insert(k_.end(), latent.begin() + rank, latent.end());
      v_.insert(v_.end(), key + own, key + own + value_dim_);
    }
    q_.insert(q_.end(), queries.begin(), queries.end());
  }

  const attnc_layer_config& c_;
  int64_t kv_heads_, value_dim_, dim_;
  std::vector<float> q_, k_, v_, mask_;
};

Vector gated_heads(const attnc_layer_config& config, const attnc_attention_args& attention,
                   const dsl::Spec& spec, int64_t b, int64_t i) {
  Vector heads;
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
  const int64_t d_model = config.proj_weight.rows;
  const attnc_dtype type = args.dtype == ATTNC_NONE ? attnc_dtype{ATTNC_F32} : args.dtype;
  Distance distance;
  for (int64_t b = 0; b < args.batch; ++b) {
    const int64_t first = args.starts ? args.starts[b] : b * args.length;
    const int64_t length = args.starts ? args.starts[b + 1] - first : args.length;
    Heads all(config);
    for (int64_t i = 0; i < length; ++i) {
      const Vector x = row_of(args.x, type, first + i, d_model);
      all.add(x, config.cross ? Vector() : x, args.positions ? args.positions[first + i] : i);
    }
    for (int64_t j = 0; j < args.context_length; ++j)
      all.add({},
              row_of(args.context, type, (b * args.context_length) + j, config.k_weight.columns),
              0);
    const attnc_attention_args attention = all.call(args, b);
    for (int64_t i = 0; i < length; ++i) {
      Vector heads = gated_heads(config, attention, spec, b, i);
      const Vector logits = linear(row_of(args.x, type, first + i, d_model).data(),
                                   config.gate_weight, config.gate_bias);
      for (size_t x = 0; x < logits.size(); ++x) heads[x] /= 1 + std::exp(-logits[x]);
      const Vector y = linear(heads.data(), config.proj_weight, config.proj_bias);
      for (int64_t x = 0; x < d_model; ++x)
        distance.add(load(args.y, type, ((first + i) * d_model) + x), y[x]);
    }
  }
  return distance;
}

}  // namespace attnc::reference
