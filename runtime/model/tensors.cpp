#include "runtime/model/tensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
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

/// From each head's q, k and v in turn, to all of q, and then k, and then v.
void sort_by_projection(Array& array, int64_t heads) {
  const size_t size = array.bytes.size() / (3 * heads);
  std::string sorted;
  for (int64_t n = 0; n < 3 * heads; ++n)
    sorted.append(array.bytes, ((3 * (n % heads)) + (n / heads)) * size, size);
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
        ignored_(scope.ignored),
        names_(scope.part.names),
        layer_(layer),
        s_(layer.settings),
        c_(layer.config),
        kept_(s_.kept_heads, s_.heads / s_.kv_heads) {}

  void read() {
    const int64_t heads = std::ssize(kept_.heads);
    s_.rank > 0 ? read_latent(heads) : read_inputs(heads);
    read({{names_.out, s_.d_model, c_.proj_weight, c_.proj_bias}}, heads * s_.value_dim);
    c_.q_norm = gains(names_.q_norm, s_.head_dim);
    c_.k_norm = gains(names_.k_norm, s_.head_dim);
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
    const std::array<Target, 3> all = {{{names_.q, heads * s_.head_dim, c_.q_weight, c_.q_bias},
                                        {names_.k, kv_rows, c_.k_weight, c_.k_bias},
                                        {names_.v, kv_rows, c_.v_weight, c_.v_bias}}};
    for (const auto* first = all.begin(); first != all.end();) {
      const auto* const end = std::find_if(
          first, all.end(), [&](const Target& t) { return t.module.name != first->module.name; });
      read({first, end}, s_.d_model);
      first = end;
    }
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
      if (names_.by_head && targets.size() > 1) sort_by_projection(array, std::ssize(kept_.heads));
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
    const std::string& name = *used_.insert(prefix_ + short_name).first;
    const Safetensors& file = checkpoint_.file_of(name);
    Array& array = layer_.matrices.emplace_back(file.read(name));
    if (array.shape == shape) return array;
    throw FormatError(file.file(),
                      fmt::format("'{}' has shape {}, but the layer's sizes imply [{}]", name,
                                  array.shape_text(), fmt::join(shape, ", ")));
  }

  const Config& config_;
  Checkpoint& checkpoint_;
  const std::string& prefix_;
  const std::vector<std::string>& ignored_;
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
