// The C entry points of the reader of models.
#include "runtime/model/model.h"

#include <attnc/attnc.h>

#include <memory>
#include <system_error>

#include "runtime/base/error.h"

struct attnc_model {
  attnc::model::Model model;
  std::unique_ptr<attnc::model::LoadedLayer> layer;
};

namespace {

using attnc::runtime::non_null;

template <class Body>
attnc_status reading(Body body) {
  return attnc::runtime::guarded([&] {
    try {
      body();
    } catch (const attnc::model::Refusal& error) {
      attnc::runtime::unsupported("{}", error.what());
    } catch (const attnc::model::FormatError& error) {
      attnc::runtime::throw_invalid("{}", error.what());
    } catch (const std::system_error& error) {
      attnc::runtime::throw_invalid("{}", error.what());
    }
  });
}

std::string_view checked_part(const char* part) {
  attnc::runtime::require(!part || *part != 0, "part is empty; name one, or leave it out");
  return part ? part : "";
}

}  // namespace

attnc_status attnc_model_open(const char* folder, attnc_model** model) {
  return reading([&] {
    attnc_model*& result = non_null(model, "model");
    result = new attnc_model{
        attnc::model::Model(attnc::model::Folder::on_disk(&non_null(folder, "folder")))};
  });
}

void attnc_model_destroy(attnc_model* model) { delete model; }

attnc_status attnc_model_layers(const attnc_model* model, const char* part, int64_t* count) {
  return reading([&] {
    non_null(count, "count") = non_null(model, "model").model.layers(checked_part(part));
  });
}

attnc_status attnc_model_read(attnc_model* model, const char* part, int64_t layer,
                              const attnc_layer_config** config) {
  return reading([&] {
    const attnc_layer_config*& result = non_null(config, "config");
    non_null(model, "model").layer.reset();
    model->layer = model->model.read(checked_part(part), layer);
    result = &model->layer->config;
  });
}
