// What attnc knows of each family of models. A family is a row of data.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace attnc::model {

/// A module with a weight.
struct Module {
  static constexpr std::string_view kAlways = "always";
  static constexpr std::string_view kIfStored = "if stored";

  std::string name;
  /// It has a bias never, if this is empty, or as above, or if the setting of this name is true.
  std::string_view bias;
};

/// What a layer's tensors are called. Those that it lacks have no name.
struct Names {
  Module q, k, v;  ///< Neighbours with one name are one tensor, which has their rows in turn.
  Module out;
  bool by_head = false;     ///< That tensor has one head's rows of each, and then the next head's.
  bool transposed = false;  ///< Weights are [inputs, outputs].
  std::string q_norm, k_norm, sinks;
  Module gate;  ///< It is the neighbour between q and k.
  /// The bias of each bucket of distances. All layers share it, so its name is outside their scope.
  std::string buckets;

  Module qkv;  ///< In place of q, k and v, it stays one matrix.
  Module q_down, q_up, kv_down, kv_up;
  std::string q_down_norm, kv_down_norm;
};

/// One kind of attention in a model.
struct Part {
  std::string_view name;   ///< A "decoder" is causal, and an "encoder" and "cross" are not.
  std::string_view scope;  ///< The prefix of a layer's tensors, with {} for its number.
  Names names;
  std::string_view only_if, unless;  ///< Settings that decide whether a model has the part.
  std::string_view layers = "num_hidden_layers", heads = "num_attention_heads";
};

struct Family {
  std::vector<std::string_view> types;
  /// Parts of one name are ways to spell it.
  std::vector<Part> parts;
  /// A JSON object of the settings that the family has, with the values that a config may omit.
  /// One that is true where a list or an object belongs is derived, unless the config has it.
  std::string defaults;
  /// The family's own word for a setting, or for a type of rotary embedding.
  std::map<std::string, std::string> synonyms;

  /// Settings that the family does not read under these names, so a config may only repeat them.
  std::vector<std::string> fixed;
  /// Settings of its published configs that seem to concern attention, but that nothing reads.
  std::vector<std::string> unread;

  bool partial_rotary = false;
  bool position_axes = false;  ///< An image's tokens have a position on each of three axes.
  std::string_view default_rope = "{}";
  float gain_offset = 0;  ///< Added to each stored gain of a normalisation.
  bool norm_across_heads = false;
  bool normalises_values = false;  ///< It does so without gains.

  bool is_hybrid = false;     ///< Some layers may have a convolution or a recurrence instead.
  bool last_is_full = false;  ///< The last layer has no window, whatever the config says.

  /// attnc.heads takes the families that run on tokens alone, and whose heads it can prune and
  /// write as circuits. It folds in the norm before attention.
  bool has_head_tools = true;
  std::string_view input_norm = "input_layernorm";

  /// The classes that the family's publisher ships beside its weights, which attend as
  /// Transformers' do.
  std::string publisher;
  std::vector<std::string_view> own_code;
};

const std::vector<Family>& families();
/// The spellings of a layer in a file with no config.
const Family& lone_layers();

/// A model inside another, which runs it as it would run alone.
struct Tower {
  std::string_view usual;  ///< Its type, unless it names one.
  bool is_only = false;    ///< Whether it can be no other.
  std::string key = "text_config";
  std::string_view part;    ///< What its one part is called, if there are several towers.
  std::string replaced_by;  ///< An older key, which wins over `key`.
};
/// The types of model that have towers.
const std::map<std::string, std::vector<Tower>>& wrappers();

/// What a checkpoint may put before a scope, since it depends on the class that saved it.
const std::vector<std::string>& roots();

/// What a model may have under a layer's scope that has no part in its attention.
const std::vector<std::string>& spare_tensors();

}  // namespace attnc::model
