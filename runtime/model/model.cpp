#include "runtime/model/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "runtime/model/loading.h"

namespace attnc::model {

Model::Model(Folder folder) : folder_(std::move(folder)) {
  const Loading loading(folder_);
  config_ = std::make_unique<Config>(loading.settings);
  dtype_ = loading.dtype;
  listing_ = Checkpoint::listing_in(folder_, loading.weights);
}

Model::~Model() = default;

std::string Model::type() const { return (*config_)["model_type"]; }

std::set<std::string> Model::files() {
  std::set<std::string> paths = {config_->file(), folder_.path_of(listing_)};
  if (!folder_.open(listing_)) return paths;
  for (const std::string& name : checkpoint().files()) paths.insert(folder_.path_of(name));
  return paths;
}

std::vector<std::string_view> Model::parts() const {
  std::vector<std::string_view> names;
  for (const Part& part : config_->family().parts) {
    if (config_->flag(part.only_if, true) && !config_->flag(part.unless) &&
        std::ranges::count(names, part.name) == 0) {
      names.push_back(part.name);
    }
  }
  return names;
}

std::vector<const Part*> Model::spellings_of(std::string_view part) const {
  const std::vector<std::string_view> names = parts();
  if (part.empty() && names.size() == 1) part = names.front();
  if (std::ranges::count(names, part) == 0) {
    const std::string fault = part.empty() ? "the model has several parts"
                                           : fmt::format("the model has no part '{}'", part);
    throw FormatError(config_->file(),
                      fmt::format("{}; name one of {}", fault, fmt::join(names, ", ")));
  }
  std::vector<const Part*> found;
  for (const Part& each : config_->family().parts) {
    if (each.name == part) found.push_back(&each);
  }
  return found;
}

int64_t Model::layers(std::string_view part) const {
  const std::string_view key = spellings_of(part).front()->layers;
  if (config_->count(key) > kMaxLayers)
    config_->reject(key, fmt::format("the limit is {}", kMaxLayers));
  return config_->count(key);
}

Settings Model::settings(std::string_view part, int64_t layer) const {
  if (layer < 0 || layer >= layers(part)) {
    throw FormatError(
        config_->file(),
        fmt::format("layer {} was asked for, but the layers are 0 to {}", layer, layers(part) - 1));
  }
  return {*config_, *spellings_of(part).front(), layer};
}

Checkpoint& Model::checkpoint() {
  return checkpoint_ ? *checkpoint_ : checkpoint_.emplace(folder_, listing_);
}

Scope Model::find_scope(std::string_view part, int64_t layer) {
  const std::vector<const Part*> spellings = spellings_of(part);
  std::vector<Scope> found;
  for (const Part* each : spellings) {
    for (const std::string& root : roots()) {
      const std::string prefix = root + fmt::format(fmt::runtime(each->scope), layer);
      if (!checkpoint().names_under(prefix).empty())
        found.push_back({prefix, *each, spare_tensors()});
    }
  }
  if (found.size() == 1) return found.front();
  throw FormatError(checkpoint().listing(),
                    found.empty()
                        ? fmt::format("there is no tensor under '{}'",
                                      fmt::format(fmt::runtime(spellings.front()->scope), layer))
                        : fmt::format("the layer is there twice, under '{}' and '{}'",
                                      found[0].prefix, found[1].prefix));
}

attnc_dtype Model::weight_type(std::string_view part, int64_t layer) {
  if (!folder_.open(listing_)) return dtype_;
  const Scope scope = find_scope(part, layer);
  const std::string name = scope.prefix + scope.part.names.out.name + ".weight";
  return checkpoint().is_at_hand(name) ? checkpoint().file_of(name).float_type(name) : dtype_;
}

std::unique_ptr<LoadedLayer> Model::read(std::string_view part, int64_t layer) {
  settings(part, layer);  // A fault of the config is told before one of the weights.
  return read_layer(*config_, checkpoint(), find_scope(part, layer), layer);
}

}  // namespace attnc::model
