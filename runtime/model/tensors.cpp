#include "runtime/model/tensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>
#include <utility>

#include "runtime/call/layer/head_map.h"
#include "runtime/model/config.h"

namespace attnc::model {
namespace {

float widen_f16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  float size =
      std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : 1024 + fraction), exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return (bits >> 15) == 0 ? size : -size;
}

float element_of(const Array& array, int64_t index) {
  uint32_t bits = 0;
  std::memcpy(&bits, &array.bytes[index * size_of(array.dtype)], size_of(array.dtype));
  if (array.dtype == ATTNC_F16) return widen_f16(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(array.dtype == ATTNC_BF16 ? bits << 16 : bits);
}

/// From each head's rows of some projections in turn, to all the rows of each projection in turn.
void sort_by_projection(Array& array, int64_t heads, int64_t projections) {
  const size_t size = array.bytes.size() / (projections * heads);
  std::string sorted;
  for (int64_t n = 0; n < projections * heads; ++n)
    sorted.append(array.bytes, ((projections * (n % heads)) + (n / heads)) * size, size);
  array.bytes = std::move(sorted);
}

attnc_matrix rows_of(attnc_matrix m, int64_t first, int64_t count) {
  m.data = static_cast<const char*>(m.data) + (first * m.row_stride * size_of(m.dtype));
  m.rows = count;
  return m;
}

attnc_matrix transposed(const attnc_matrix& m) {
  return {m.data, m.dtype, m.columns, m.rows, m.column_stride, m.row_stride};
}

class TensorReader {
 public:
  TensorReader(const Config& config, Checkpoint& checkpoint, const Scope& scope, LoadedLayer& layer)
      : config_(config),
        checkpoint_(checkpoint),
        prefix_(scope.prefix),
        root_(scope.root),
        ignored_(scope.ignored),
        names_(scope.part.names),
        layer_(layer),
        s_(layer.settings),
        c_(layer.config),
        kept_(s_.kept_heads, s_.heads / s_.kv_heads) {}

  void read() {
    // Gemma 4 is published with these, though the layer never uses them.
    if (s_.borrows) ignored_.insert(ignored_.end(), {names_.k.name, names_.v.name, names_.k_norm});
    const int64_t heads = std::ssize(kept_.heads);
    s_.rank > 0 ? read_latent(heads) : read_inputs(heads);
    read({{names_.out, s_.d_model, c_.proj_weight, c_.proj_bias}}, heads * s_.value_dim);
    read_norms();
    if (!s_.buckets.empty()) read_buckets();
    if (!names_.sinks.empty()) {
      const Array& stored = tensor(names_.sinks, {heads});
      std::vector<float>& sinks = layer_.lists.emplace_back(s_.heads);
      for (int64_t h = 0; h < heads; ++h) sinks[kept_.heads[h]] = element_of(stored, h);
      c_.sinks = sinks.data();
    }
    for (const std::string& name : checkpoint_.names_under(prefix_)) {
      const auto covers = [&](const std::string& item) {
        return (name + ".").starts_with(prefix_ + item + ".");
      };
      if (used_.contains(name) || std::ranges::any_of(ignored_, covers)) continue;
      throw Refusal(checkpoint_.listing(),
                    fmt::format("the layer has the tensor '{}', which attnc would not use", name));
    }
  }

 private:
  struct Target {
    const Module& module;
    int64_t rows;
    attnc_matrix &weight, &bias;
  };

  void read_inputs(int64_t heads) {
    const int64_t kv_rows = std::ssize(kept_.kv_heads) * s_.head_dim;
    if (!names_.qkv.name.empty()) {
      read({{names_.qkv, (heads * s_.head_dim) + (2 * kv_rows), c_.qkv_weight, c_.qkv_bias}},
           s_.d_model);
      return;
    }
    std::vector<Target> all = {{names_.q, heads * s_.head_dim, c_.q_weight, c_.q_bias}};
    if (!names_.gate.name.empty())
      all.push_back({names_.gate, heads * s_.head_dim, c_.gate_weight, c_.gate_bias});
    if (!s_.borrows) all.push_back({names_.k, kv_rows, c_.k_weight, c_.k_bias});
    if (!s_.borrows && !s_.values_are_keys)
      all.push_back({names_.v, kv_rows, c_.v_weight, c_.v_bias});
    for (auto first = all.begin(); first != all.end();) {
      const auto end = std::find_if(
          first, all.end(), [&](const Target& t) { return t.module.name != first->module.name; });
      read({first, end}, s_.d_model);
      first = end;
    }
    if (!s_.values_are_keys) return;
    c_.v_weight = c_.k_weight;
    c_.v_bias = c_.k_bias;
  }

  void read_norms() {
    const Family& family = config_.family();
    const bool across = family.norm_across_heads;
    c_.norm_across_heads = across ? 1 : 0;
    c_.q_norm = gains(names_.q_norm, s_.head_dim * (across ? s_.heads : 1));
    if (s_.borrows) return;
    c_.k_norm = gains(names_.k_norm, s_.head_dim * (across ? s_.kv_heads : 1));
    if (family.normalises_values) c_.v_norm = layer_.lists.emplace_back(s_.head_dim, 1.0f).data();
  }

  void read_buckets() {
    const Array& stored = tensor_named(root_ + names_.buckets,
                                       {config_.count("relative_attention_num_buckets"), s_.heads});
    std::vector<float>& biases = layer_.lists.emplace_back();
    for (int64_t h = 0; h < s_.heads; ++h) {
      for (const int64_t bucket : s_.buckets)
        biases.push_back(element_of(stored, (bucket * s_.heads) + h));
    }
    c_.distance_bias = biases.data();
    c_.distance_count = std::ssize(s_.buckets);
  }

  void read_latent(int64_t heads) {
    if (s_.q_rank > 0) {
      read({{names_.q_down, s_.q_rank, c_.q_down_weight, c_.q_down_bias}}, s_.d_model);
      c_.q_down_norm = gains(names_.q_down_norm, s_.q_rank);
    }
    read({{s_.q_rank > 0 ? names_.q_up : names_.q, heads * s_.head_dim, c_.q_weight, c_.q_bias}},
         s_.q_rank > 0 ? s_.q_rank : s_.d_model);
    read({{names_.kv_down, s_.rank + s_.shared, c_.kv_down_weight, c_.kv_down_bias}}, s_.d_model);
    c_.kv_down_norm = gains(names_.kv_down_norm, s_.rank);
    attnc_matrix no_bias{};
    const int64_t each = s_.head_dim - s_.shared + s_.value_dim;
    read({{names_.kv_up, heads * each, c_.kv_up_weight, no_bias}}, s_.rank);
  }

  /// Reads a module, whose rows belong to the targets in turn.
  void read(const std::vector<Target>& targets, int64_t columns) {
    const Module& module = targets.front().module;
    int64_t rows = 0;
    for (const Target& target : targets) rows += target.rows;
    const auto matrix = [&](const char* kind, const std::vector<int64_t>& shape) {
      Array& array = tensor(module.name + kind, shape);
      if (names_.by_head && targets.size() > 1)
        sort_by_projection(array, std::ssize(kept_.heads), std::ssize(targets));
      return attnc_dense(array.bytes.data(), array.dtype, shape[0],
                         shape.size() == 2 ? shape[1] : 1);
    };
    const attnc_matrix weight = names_.transposed ? transposed(matrix(".weight", {columns, rows}))
                                                  : matrix(".weight", {rows, columns});
    const bool biased = module.bias == Module::kIfStored
                            ? checkpoint_.contains(prefix_ + module.name + ".bias")
                            : module.bias == Module::kAlways || config_.flag(module.bias);
    const attnc_matrix bias = biased ? matrix(".bias", {rows}) : attnc_matrix{};
    int64_t first = 0;
    for (const Target& target : targets) {
      target.weight = rows_of(weight, first, target.rows);
      if (biased) target.bias = transposed(rows_of(bias, first, target.rows));
      first += target.rows;
    }
  }

  const float* gains(const std::string& name, int64_t count) {
    if (name.empty()) return nullptr;
    const Array& stored = tensor(name, {count});
    std::vector<float>& values = layer_.lists.emplace_back(count);
    for (int64_t x = 0; x < count; ++x)
      values[x] = element_of(stored, x) + config_.family().gain_offset;
    return values.data();
  }

  Array& tensor(const std::string& short_name, const std::vector<int64_t>& shape) {
    return tensor_named(prefix_ + short_name, shape);
  }

  Array& tensor_named(const std::string& name, const std::vector<int64_t>& shape) {
    used_.insert(name);
    const Safetensors& file = checkpoint_.file_of(name);
    Array& array = layer_.matrices.emplace_back(file.read(name));
    if (array.shape == shape) return array;
    throw FormatError(file.file(),
                      fmt::format("'{}' has shape {}, but the layer's sizes imply [{}]", name,
                                  array.shape_text(), fmt::join(shape, ", ")));
  }

  const Config& config_;
  Checkpoint& checkpoint_;
  const std::string &prefix_, &root_;
  std::vector<std::string> ignored_;
  const Names& names_;
  LoadedLayer& layer_;
  const Settings& s_;
  attnc_layer_config& c_;
  runtime::HeadSet kept_;
  std::set<std::string> used_;
};

}  // namespace

std::unique_ptr<LoadedLayer> read_layer(const Config& config, Checkpoint& checkpoint,
                                        const Scope& scope, int64_t layer) {
  auto loaded = std::make_unique<LoadedLayer>(LoadedLayer{{config, scope.part, layer}});
  loaded->config = loaded->settings.layer_config();
  TensorReader(config, checkpoint, scope, *loaded).read();
  return loaded;
}

}  // namespace attnc::model
