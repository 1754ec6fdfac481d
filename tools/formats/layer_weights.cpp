#include "tools/formats/layer_weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

namespace attnc::tools {
namespace {

struct Naming {
  std::string_view qkv, proj;
  bool transposed;
};

constexpr auto kNamings =
    std::to_array<Naming>({{"qkv", "proj", false}, {"c_attn", "c_proj", true}});

struct Found {
  std::string prefix;
  Naming naming;
};

Found find_layer(const Safetensors& file, const std::string& prefix) {
  std::vector<Found> layers;
  for (const std::string& name : file.names()) {
    for (const Naming& naming : kNamings) {
      const std::string suffix = fmt::format("{}.weight", naming.qkv);
      if (!name.ends_with(suffix)) continue;
      const Found& layer =
          layers.emplace_back(Found{name.substr(0, name.size() - suffix.size()), naming});
      if (layer.prefix == prefix || layer.prefix == prefix + ".") return layer;
    }
  }
  if (layers.size() == 1 && prefix.empty()) return layers.front();
  if (layers.empty())
    throw FormatError(file.file(),
                      "there is no tensor named qkv.weight or c_attn.weight, under any prefix");
  std::vector<std::string> prefixes(layers.size());
  std::ranges::transform(layers, prefixes.begin(), &Found::prefix);
  throw FormatError(
      file.file(), fmt::format("there is no layer under the prefix '{}'; give --prefix one of '{}'",
                               prefix, fmt::join(prefixes, "', '")));
}

attnc_matrix matrix_of(const Array& array, bool transposed) {
  if (array.shape.empty()) return {};
  const int64_t rows = array.shape.size() == 2 ? array.shape.front() : 1;
  const int64_t columns = array.shape.back();
  if (transposed) return {array.bytes.data(), array.dtype, columns, rows, 1, columns};
  return attnc_dense(array.bytes.data(), array.dtype, rows, columns);
}

}  // namespace

LayerWeights::LayerWeights(const Safetensors& file, const std::string& prefix) {
  const Found layer = find_layer(file, prefix);
  const auto read = [&](std::string_view part, std::string_view kind, size_t rank) {
    const std::string name = fmt::format("{}{}.{}", layer.prefix, part, kind);
    if (kind == "bias" && !file.contains(name)) return Array();
    Array array = file.read(name);
    if (array.shape.size() == rank) return array;
    throw FormatError(file.file(),
                      fmt::format("'{}' has shape {}, but it must have {} dimension(s)", name,
                                  array.shape_text(), rank));
  };
  transposed_ = layer.naming.transposed;
  qkv_weight_ = read(layer.naming.qkv, "weight", 2);
  qkv_bias_ = read(layer.naming.qkv, "bias", 1);
  proj_weight_ = read(layer.naming.proj, "weight", 2);
  proj_bias_ = read(layer.naming.proj, "bias", 1);
}

LayerConfig LayerWeights::config() const {
  LayerConfig config;
  config.qkv_weight = matrix_of(qkv_weight_, transposed_);
  config.qkv_bias = matrix_of(qkv_bias_, false);
  config.proj_weight = matrix_of(proj_weight_, transposed_);
  config.proj_bias = matrix_of(proj_bias_, false);
  return config;
}

}  // namespace attnc::tools
