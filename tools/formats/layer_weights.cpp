#include "tools/formats/layer_weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>
#include <string_view>
#include <vector>

namespace attnc::tools {
namespace {

constexpr const char* kFormat = "1";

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

std::vector<Found> all_layers(const Safetensors& file) {
  std::vector<Found> layers;
  for (const std::string& name : file.names()) {
    for (const Naming& naming : kNamings) {
      const std::string suffix = fmt::format("{}.weight", naming.qkv);
      if (name.ends_with(suffix))
        layers.push_back({name.substr(0, name.size() - suffix.size()), naming});
    }
  }
  return layers;
}

Found find_layer(const Safetensors& file, const std::string& prefix) {
  const std::vector<Found> layers = all_layers(file);
  for (const Found& layer : layers) {
    if (layer.prefix == prefix || layer.prefix == prefix + ".") return layer;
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

/// GPT-2 saves its causal mask, and the score that it gave to hidden keys.
bool is_known_buffer(std::string_view name, const std::vector<int64_t>& shape) {
  if (name == "masked_bias") return true;
  return name == "bias" && shape.size() >= 2 && shape.back() == shape[shape.size() - 2] &&
         std::all_of(shape.begin(), shape.end() - 2, [](int64_t extent) { return extent == 1; });
}

void refuse_unknown_tensors(const Safetensors& file, const Found& layer,
                            const std::vector<std::string>& ignored) {
  std::vector<std::string> known;
  for (const std::string_view part : {layer.naming.qkv, layer.naming.proj}) {
    for (const char* kind : {"weight", "bias"}) known.push_back(fmt::format("{}.{}", part, kind));
  }
  const std::vector<Found> layers = all_layers(file);
  std::vector<std::string> unknown;
  for (const std::string& whole : file.names()) {
    if (!whole.starts_with(layer.prefix)) continue;
    const std::string name = whole.substr(layer.prefix.size());
    const auto covers = [&](const std::string& item) {
      return name == item || name.starts_with(item + ".");
    };
    const auto owns = [&](const Found& other) {
      return other.prefix.size() > layer.prefix.size() && whole.starts_with(other.prefix);
    };
    if (std::ranges::count(known, name) == 0 && std::ranges::none_of(ignored, covers) &&
        std::ranges::none_of(layers, owns) && !is_known_buffer(name, file.shape(whole)))
      unknown.push_back(name);
  }
  if (unknown.empty()) return;
  constexpr ptrdiff_t kMostListed = 8;
  const ptrdiff_t listed = std::min(std::ssize(unknown), kMostListed);
  throw FormatError(
      file.file(),
      fmt::format("the layer has tensors that attnc would not use: '{0}{1}'{2}. If they are no "
                  "part of its attention, leave them out with --ignore, as in --ignore {3}",
                  layer.prefix,
                  fmt::join(unknown.begin(), unknown.begin() + listed, "', '" + layer.prefix),
                  listed < std::ssize(unknown) ? " and more" : "", unknown.front()));
}

attnc_matrix matrix_of(const Array& array, bool transposed) {
  if (array.shape.empty()) return {};
  const int64_t rows = array.shape.size() == 2 ? array.shape.front() : 1;
  const int64_t columns = array.shape.back();
  if (transposed) return {array.bytes.data(), array.dtype, columns, rows, 1, columns};
  return attnc_dense(array.bytes.data(), array.dtype, rows, columns);
}

}  // namespace

LayerWeights::LayerWeights(const Safetensors& file, const std::string& prefix, int64_t heads,
                           int64_t kv_heads, const std::vector<std::string>& ignored)
    : heads_(heads), kv_heads_(kv_heads) {
  read_heads(file);
  const Found layer = find_layer(file, prefix);
  if (file.contains(layer.prefix + "kept_heads")) {
    throw FormatError(file.file(),
                      "this is the state of a pruned MultiHeadAttention; save its weights and "
                      "kept_heads with attnc.LayerWeights instead");
  }
  refuse_unknown_tensors(file, layer, ignored);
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
  const int64_t width = matrix_of(proj_weight_, transposed_).columns;
  if (kept_.empty() && heads_ > 0 && width % heads_ == 0) head_dim_ = width / heads_;
}

void LayerWeights::read_heads(const Safetensors& file) {
  const auto& metadata = file.metadata();
  const auto expect = [&](bool holds, const std::string& message) {
    if (!holds) throw FormatError(file.file(), message);
  };
  if (!metadata.contains("attnc_format")) {
    expect(heads_ > 0, "the file does not say how many heads there are; give --heads");
    return;
  }
  expect(metadata.at("attnc_format") == kFormat,
         fmt::format("attnc_format {} is not known to this attnc, which reads format {}",
                     metadata.at("attnc_format"), kFormat));
  const auto numbers = [&](const std::string& key, bool several) {
    std::vector<int32_t> values;
    std::istringstream items(metadata.contains(key) ? metadata.at(key) : "");
    for (std::string item; std::getline(items, item, ',');) {
      const auto [end, error] =
          std::from_chars(item.data(), item.data() + item.size(), values.emplace_back());
      expect(error == std::errc() && *end == 0,
             fmt::format("the metadata's {} has '{}', which is not a number", key, item));
    }
    expect(several ? !values.empty() : values.size() == 1,
           fmt::format("the metadata's {} is missing or malformed", key));
    return values;
  };
  const auto agree = [&](int64_t given, const std::string& key) {
    const int64_t stored = numbers(key, false).front();
    expect(given == 0 || given == stored,
           fmt::format("the file's {} is {}, counted before pruning, but {} was given", key, stored,
                       given));
    return stored;
  };
  heads_ = agree(heads_, "heads");
  kv_heads_ = agree(kv_heads_, "kv_heads");
  head_dim_ = agree(0, "head_dim");
  kept_ = numbers("kept_heads", true);
}

LayerConfig LayerWeights::config() const {
  LayerConfig config;
  config.heads = heads_;
  config.kv_heads = kv_heads_;
  config.head_dim = head_dim_;
  config.kept_heads = kept_.empty() ? nullptr : kept_.data();
  config.kept_count = std::ssize(kept_);
  config.qkv_weight = matrix_of(qkv_weight_, transposed_);
  config.qkv_bias = matrix_of(qkv_bias_, false);
  config.proj_weight = matrix_of(proj_weight_, transposed_);
  config.proj_bias = matrix_of(proj_bias_, false);
  return config;
}

void write_pruned(const std::string& path, const LayerConfig& config) {
  std::map<std::string, Stored> tensors;
  const auto add = [&](const std::string& name, const attnc_matrix& weight,
                       const attnc_matrix& bias) {
    tensors[name + ".weight"] = {weight.data, weight.dtype, {weight.rows, weight.columns}};
    if (bias.data) tensors[name + ".bias"] = {bias.data, bias.dtype, {bias.columns}};
  };
  add("qkv", config.qkv_weight, config.qkv_bias);
  add("proj", config.proj_weight, config.proj_bias);
  write_safetensors(
      path, tensors,
      {{"attnc_format", kFormat},
       {"heads", std::to_string(config.heads)},
       {"kv_heads", std::to_string(config.kv_heads == 0 ? config.heads : config.kv_heads)},
       {"head_dim", std::to_string(config.proj_weight.columns / config.kept_count)},
       {"kept_heads",
        fmt::to_string(fmt::join(config.kept_heads, config.kept_heads + config.kept_count, ","))}});
}

}  // namespace attnc::tools
