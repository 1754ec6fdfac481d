#include "runtime/model/layer_file.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "runtime/model/config.h"

namespace attnc::model {
namespace {

constexpr const char* kPrunedFormat = "1";

/// GPT-2 saves this as "bias". Any other tensor of that name would change the scores.
bool is_causal_mask(const Safetensors& file, const std::string& name) {
  if (!file.contains(name) || file.shape(name).size() < 2) return false;
  const auto side = static_cast<size_t>(file.shape(name).back());
  const std::string bytes = file.bytes(name);
  if (bytes.empty() || std::cmp_not_equal(byte_count(file.shape(name), 1).value_or(0), side * side))
    return false;
  const size_t size = bytes.size() / (side * side);
  const std::string zero(size, '\0');
  std::string mask;
  for (size_t n = 0; n < side * side; ++n)
    mask.append(n % side <= n / side ? bytes : zero, 0, size);
  return bytes == mask && !bytes.starts_with(zero);
}

Scope scope_in(const Safetensors& file, const LayerChoice& choice) {
  std::map<std::string, const Part*> layers;
  for (const std::string& name : file.names()) {
    for (const Part& part : lone_layers().parts) {
      const std::string ending = part.names.qkv.name + ".weight";
      if (name.ends_with(ending)) layers[name.substr(0, name.size() - ending.size())] = &part;
    }
  }
  if (layers.empty())
    throw FormatError(file.file(), "there is no qkv.weight or c_attn.weight, under any prefix");
  std::string prefix = choice.prefix + (layers.contains(choice.prefix) ? "" : ".");
  if (choice.prefix.empty() && layers.size() == 1) prefix = layers.begin()->first;
  if (!layers.contains(prefix)) {
    std::string message =
        fmt::format("no layer has the prefix '{}'; give --prefix one of", choice.prefix);
    for (const auto& [other, part] : layers) message += " '" + other + "'";
    throw FormatError(file.file(), message);
  }
  if (file.contains(prefix + "kept_heads"))
    throw FormatError(file.file(),
                      "this is a pruned MultiHeadAttention; save it as attnc.LayerWeights");
  Scope scope = {prefix, *layers[prefix], choice.ignored};
  scope.ignored.emplace_back("masked_bias");
  if (is_causal_mask(file, prefix + "bias")) scope.ignored.emplace_back("bias");
  for (const auto& [other, part] : layers) {
    if (other.size() > prefix.size() && other.starts_with(prefix))
      scope.ignored.push_back(other.substr(prefix.size(), other.size() - prefix.size() - 1));
  }
  return scope;
}

/// Returns the heads as a model's config has them.
Json heads_in(const Fields& metadata, const LayerChoice& choice) {
  Json heads = {{"heads", choice.heads}};
  if (choice.kv_heads > 0) heads["num_key_value_heads"] = choice.kv_heads;
  if (!metadata.has("attnc_format") && choice.heads > 0) return heads;
  if (metadata["attnc_format"] != kPrunedFormat)
    metadata.reject("attnc_format", "a pruned file has 1, and a file without it needs --heads");
  const auto numbers = [&](const char* key) {
    const std::string text = metadata.all().value(key, "");
    const bool is_list =
        !text.empty() && text.find_first_not_of("0123456789,") == std::string::npos;
    Json list = Json::parse(is_list ? "[" + text + "]" : "", nullptr, false);
    if (!list.is_array()) metadata.reject(key, "it must be in whole numbers");
    return list;
  };
  const auto count = [&](const char* key, int64_t given) {
    const Json list = numbers(key);
    if (list.size() > 1 || (given > 0 && list[0] != given))
      metadata.reject(key, fmt::format("it is counted before pruning, and {} was given", given));
    return list[0];
  };
  return {{"heads", count("heads", choice.heads)},
          {"num_key_value_heads", count("kv_heads", choice.kv_heads)},
          {"attnc_kept_heads", Json::array({numbers("kept_heads")})}};
}

}  // namespace

std::unique_ptr<LoadedLayer> read_layer_file(Safetensors file, const LayerChoice& choice) {
  const Fields metadata(file.metadata(), file.file());
  Json sizes = heads_in(metadata, choice);
  const Scope scope = scope_in(file, choice);
  const std::string out = scope.prefix + scope.part.names.out.name + ".weight";
  std::vector<int64_t> shape = file.shape(out);
  if (scope.part.names.transposed) std::ranges::reverse(shape);
  const int64_t heads =
      metadata.has("attnc_format") ? std::ssize(sizes["attnc_kept_heads"][0]) : choice.heads;
  if (shape.size() != 2) throw FormatError(file.file(), fmt::format("'{}' is not a matrix", out));
  if (shape[1] % heads != 0) {
    throw FormatError(
        file.file(),
        fmt::format("'{}' takes {}, which is not divisible by the {} heads", out, shape[1], heads));
  }
  sizes.update({{"hidden_size", shape[0]}, {"head_dim", shape[1] / heads}});
  if (metadata.has("attnc_format") && metadata.has("head_dim") &&
      metadata["head_dim"] != sizes["head_dim"].dump())
    metadata.reject("head_dim", fmt::format("that of the weights is {}", shape[1] / heads));
  Checkpoint checkpoint(std::move(file));
  return read_layer(Config({sizes, metadata.file()}, lone_layers()), checkpoint, scope, 0);
}

std::string pruned_file(const attnc_layer_config& c) {
  Json header;
  header["__metadata__"] = {
      {"attnc_format", kPrunedFormat},
      {"heads", std::to_string(c.heads)},
      {"kv_heads", std::to_string(c.kv_heads)},
      {"head_dim", std::to_string(c.head_dim)},
      {"kept_heads", fmt::to_string(fmt::join(c.kept_heads, c.kept_heads + c.kept_count, ","))}};
  const std::map<std::string, attnc_matrix> tensors = {{"qkv.weight", c.qkv_weight},
                                                       {"qkv.bias", c.qkv_bias},
                                                       {"proj.weight", c.proj_weight},
                                                       {"proj.bias", c.proj_bias}};
  std::string data;
  // The widest type goes first, so that every tensor is aligned.
  for (const auto& [dtype, type] :
       {std::pair(ATTNC_F32, "F32"), {ATTNC_F16, "F16"}, {ATTNC_BF16, "BF16"}}) {
    for (const auto& [name, m] : tensors) {
      if (m.dtype != dtype) continue;
      const size_t begin = data.size();
      data.append(static_cast<const char*>(m.data), m.rows * m.columns * size_of(m.dtype));
      header[name] = {
          {"dtype", type}, {"shape", {m.rows, m.columns}}, {"data_offsets", {begin, data.size()}}};
      if (name.ends_with("bias")) header[name]["shape"].erase(0);
    }
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
}

}  // namespace attnc::model
