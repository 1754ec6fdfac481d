#include "runtime/model/loading.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "runtime/model/files/array.h"

namespace attnc::model {
namespace {

Fields settings_of_tower(const Fields& whole, const Tower& tower) {
  const bool is_replaced = !tower.replaced_by.empty() && whole.has(tower.replaced_by);
  const std::string& key = is_replaced ? tower.replaced_by : tower.key;
  Json given = whole.has(key) || tower.part.empty() ? whole[key] : Json::object();
  if (!given.is_object()) whole.reject(key, "it must be an object");
  if (given["model_type"].is_null()) given["model_type"] = tower.usual;
  const Fields own(given, whole.file());
  if (tower.is_only && own["model_type"] != tower.usual) own.refuse("model_type");
  // Only a Mistral that stands alone is taken for the variant that has types of layer.
  if (own["model_type"] == "mistral" && own.has("layer_types")) own.refuse("layer_types");
  return own;
}

/// A model with images must be known too, since some, like PaliGemma, change how its text attends.
std::vector<std::pair<std::string_view, Fields>> towers_of(const Fields& whole) {
  const Json& type = whole["model_type"];
  if (!type.is_string() || !wrappers().contains(type)) {
    family_of(whole);
    if (whole.has("text_config")) whole.refuse("text_config");
    return {{"", whole}};
  }
  if (!whole.flag("is_causal", true)) whole.refuse("is_causal");
  std::vector<std::pair<std::string_view, Fields>> towers;
  for (const Tower& tower : wrappers().at(type))
    towers.emplace_back(tower.part, settings_of_tower(whole, tower));
  return towers;
}

/// A class is "module.Class", after "owner/repository--" if it is another repository's.
bool is_published(const Json& reference, const Family& family) {
  if (!reference.is_string()) return false;
  std::string name = reference;
  if (name.starts_with(family.publisher + "/") && name.find("--") != std::string::npos)
    name.erase(0, name.find("--") + 2);
  return std::ranges::count(family.own_code, name) > 0;
}

void refuse_other_code(const Fields& config, const Family& family) {
  if (config.has("auto_map") && !config["auto_map"].is_object()) config.refuse("auto_map");
  for (const auto& [role, reference] : config["auto_map"].items()) {
    if (role != "AutoConfig" && !role.starts_with("AutoModel")) continue;
    if (is_published(reference, family)) continue;
    throw Refusal(
        config.file(),
        fmt::format("auto_map gives {} code of the model's own, whose attention attnc cannot know",
                    role));
  }
  // Any other name is a kernel from a hub, or one that a program registers.
  static const std::set<Json> kExact = {nullptr,
                                        "attnc",
                                        "eager",
                                        "sdpa",
                                        "flex_attention",
                                        "flash_attention_2",
                                        "flash_attention_3",
                                        "flash_attention_4"};
  if (!kExact.contains(config["attn_implementation"])) config.refuse("attn_implementation");
}

/// These methods store a quantised projection in another type, so one of floats runs as it is.
/// Others may round floats as they load or run, or round the activations or the cache.
void refuse_quantising(const Fields& config) {
  static const std::set<Json> kStored = {nullptr, "awq", "fp8", "gptq", "mxfp4", "mxfp8"};
  const Fields method(config["quantization_config"], config.file());
  if (!kStored.contains(method["quant_method"])) {
    Fields({{"quantization_config's quant_method", method["quant_method"]}}, config.file())
        .refuse("quantization_config's quant_method");
  }
  for (const char* key : {"load_in_4bit", "load_in_8bit"}) {
    if (method.flag(key)) method.refuse(key);
  }
}

void refuse_other_weights(const Folder& folder) {
  for (const std::string& name : folder.names) {
    if (name == "adapter_config.json")
      throw Refusal(folder.path_of(name), "attnc does not apply an adapter; merge it first");
    if (name.starts_with("shard-") && name.find("-model-") != std::string::npos &&
        name.ends_with(".safetensors")) {
      throw Refusal(folder.path_of(name),
                    "attnc does not read a distributed checkpoint; consolidate it first");
    }
  }
}

attnc_dtype dtype_named(const Fields& config, attnc_dtype otherwise) {
  static const std::map<Json, attnc_dtype> kTypes = {
      {"float64", ATTNC_F32}, {"double", ATTNC_F32}, {"float32", ATTNC_F32},  {"float", ATTNC_F32},
      {"float16", ATTNC_F16}, {"half", ATTNC_F16},   {"bfloat16", ATTNC_BF16}};
  const char* const key = config.has("dtype") ? "dtype" : "torch_dtype";
  if (!config.has(key)) return otherwise;
  if (!kTypes.contains(config[key])) config.refuse(key);
  return kTypes.at(config[key]);
}

}  // namespace

Loading::Loading(const Folder& folder) {
  refuse_other_weights(folder);
  const Fields whole(folder.read_json("config.json"), folder.path_of("config.json"));
  // This names other configs, of which the release of Transformers picks one.
  if (!whole["configuration_files"].empty()) whole.refuse("configuration_files");
  towers = towers_of(whole);
  for (const auto& [name, settings] : towers) {
    for (const Fields* config : {&settings, &whole}) {
      refuse_other_code(*config, family_of(settings));
      refuse_quantising(*config);
      dtype = dtype_named(*config, dtype);
    }
  }
  type = (towers.size() == 1 ? towers.front().second : whole)["model_type"];
  const char* const key = "transformers_weights";
  if (!whole.has(key)) return;
  if (whole[key].is_string()) weights = whole[key];
  if (!Folder::stays_inside(weights) ||
      !(weights.ends_with(".safetensors") || weights.ends_with(".safetensors.index.json")))
    whole.reject(key, "it must name a safetensors file or its index, inside the folder");
}

}  // namespace attnc::model
