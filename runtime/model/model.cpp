#include "runtime/model/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "runtime/model/layer_types.h"
#include "runtime/model/loading.h"

namespace attnc::model {
namespace {

/// Every layer has this tensor, and its name tells apart the spellings that share a scope.
std::string output_of(const Scope& scope) {
  return scope.prefix + scope.part.names.out.name + ".weight";
}

}  // namespace

Model::Model(Folder folder) : folder_(std::move(folder)) {
  const Loading loading(folder_);
  for (const auto& [tower, settings] : loading.towers) {
    const auto config = std::make_shared<const Config>(settings);
    for (const Part& part : config->family().parts) {
      if (!config->flag(part.only_if, true) || config->flag(part.unless)) continue;
      const std::string_view name = tower.empty() ? part.name : tower;
      if (stacks_.empty() || stacks_.back().name != name) stacks_.push_back({name, config});
      stacks_.back().spellings.push_back(&part);
    }
  }
  type_ = loading.type;
  dtype_ = loading.dtype;
  listing_ = Checkpoint::listing_in(folder_, loading.weights);
}

std::set<std::string> Model::files() {
  std::set<std::string> paths = {folder_.path_of("config.json"), folder_.path_of(listing_)};
  if (!folder_.open(listing_)) return paths;
  for (const std::string& name : checkpoint().files()) paths.insert(folder_.path_of(name));
  return paths;
}

std::vector<std::string_view> Model::parts() const {
  std::vector<std::string_view> names;
  std::ranges::transform(stacks_, std::back_inserter(names), &Stack::name);
  return names;
}

const Model::Stack& Model::stack_of(std::string_view part) const {
  if (part.empty() && stacks_.size() == 1) return stacks_.front();
  const auto found = std::ranges::find(stacks_, part, &Stack::name);
  if (found != stacks_.end()) return *found;
  const std::string fault = part.empty() ? "the model has several parts"
                                         : fmt::format("the model has no part '{}'", part);
  throw FormatError(folder_.path_of("config.json"),
                    fmt::format("{}; name one of {}", fault, fmt::join(parts(), ", ")));
}

int64_t Model::layers(std::string_view part) const {
  const auto& [name, config, spellings] = stack_of(part);
  const std::string_view own = spellings.front()->layers;
  const std::string_view key = config->has(own) ? own : "num_hidden_layers";
  if (config->count(key) > kMaxLayers)
    config->reject(key, fmt::format("the limit is {}", kMaxLayers));
  return config->count(key);
}

bool Model::attends(std::string_view part, int64_t layer) const {
  return type_of_layer(*stack_of(part).config, layer) != LayerType::other;
}

Settings Model::settings(std::string_view part, int64_t layer) const {
  const Stack& stack = stack_of(part);
  if (layer < 0 || layer >= layers(part)) {
    throw FormatError(
        stack.config->file(),
        fmt::format("layer {} was asked for, but the layers are 0 to {}", layer, layers(part) - 1));
  }
  return {*stack.config, *stack.spellings.front(), layer};
}

Checkpoint& Model::checkpoint() {
  return checkpoint_ ? *checkpoint_ : checkpoint_.emplace(folder_, listing_);
}

Scope Model::find_scope(std::string_view part, int64_t layer) {
  const std::vector<const Part*>& spellings = stack_of(part).spellings;
  std::vector<Scope> found;
  for (const Part* each : spellings) {
    for (const std::string& root : roots()) {
      const std::string prefix = root + fmt::format(fmt::runtime(each->scope), layer);
      if (!checkpoint().names_under(prefix).empty())
        found.push_back({prefix, *each, spare_tensors(), root});
    }
  }
  if (found.size() == 1) return found.front();
  if (found.size() == 2 && found[0].prefix == found[1].prefix)
    return found[checkpoint().contains(output_of(found[0])) ? 0 : 1];
  throw FormatError(checkpoint().listing(),
                    found.empty()
                        ? fmt::format("there is no tensor under '{}'",
                                      fmt::format(fmt::runtime(spellings.front()->scope), layer))
                        : fmt::format("the layer is there twice, under '{}' and '{}'",
                                      found[0].prefix, found[1].prefix));
}

attnc_dtype Model::weight_type(std::string_view part, int64_t layer) {
  if (!folder_.open(listing_)) return dtype_;
  const std::string name = output_of(find_scope(part, layer));
  return checkpoint().is_at_hand(name) ? checkpoint().file_of(name).float_type(name) : dtype_;
}

std::unique_ptr<LoadedLayer> Model::read(std::string_view part, int64_t layer) {
  settings(part, layer);  // A fault of the config is told before one of the weights.
  return read_layer(*stack_of(part).config, checkpoint(), find_scope(part, layer), layer);
}

}  // namespace attnc::model
