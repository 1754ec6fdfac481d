#include "runtime/bindings/python/native/layer_config.h"

#include <array>
#include <span>
#include <sstream>
#include <type_traits>

#include "runtime/bindings/python/native/library.h"
#include "runtime/bindings/python/native/options.h"
#include "runtime/call/layer/roles.h"
#include "runtime/model/config.h"
#include "runtime/model/layer_file.h"

namespace attnc::python {
namespace {

/// Calls `visit(key, kind, field, last)` on each field of each row. `last` is the row's last field.
template <class Settings, class Visit>
void for_each_field(Settings& settings, Visit visit) {
  for_each_option(settings, [&](const char* name, const auto& kind, auto&... fields) {
    const auto& last = std::get<sizeof...(fields) - 1>(std::tie(fields...));
    std::string key = name;
    ((visit(key.c_str(), kind, fields, last), key += '+'), ...);
  });
}

/// NumPy has no bfloat16, so that comes as uint16.
nb::object view_of(const attnc_matrix& m, bool as_row, nb::handle owner) {
  using Code = nb::dlpack::dtype_code;
  const nb::dlpack::dtype type = {
      static_cast<uint8_t>(m.dtype == ATTNC_BF16 ? Code::UInt : Code::Float),
      static_cast<uint8_t>(m.dtype == ATTNC_F32 ? 32 : 16), 1};
  const std::array shape = {static_cast<size_t>(m.rows), static_cast<size_t>(m.columns)};
  const std::array strides = {m.row_stride, m.column_stride};
  const size_t skipped = as_row ? 1 : 0;
  return nb::ndarray<nb::numpy, nb::ro>(m.data, 2 - skipped, &shape[skipped], owner,
                                        &strides[skipped], type)
      .cast();
}

nb::dict saved(LayerSettings& settings) {
  const nb::dict fields;
  const auto give = [&]<class T>(const char* key, const auto& kind, const T& field,
                                 const auto& last) {
    if (field == T{}) return;
    if constexpr (std::is_pointer_v<T>) {
      size_t length = 1;
      for (int64_t extent : std::span(kind.shape).first(kind.rank)) {
        if constexpr (requires { extent = last; }) extent = extent == kinds::kAny ? last : extent;
        length *= extent;
      }
      fields[key] = nb::ndarray<nb::numpy, std::remove_pointer_t<T>>(field, {length})
                        .cast(nb::rv_policy::copy);
    } else {
      fields[key] = field;
    }
  };
  for_each_field(settings, give);
  settings.scaling.pairs = settings.pairs();
  for_each_field(settings.scaling, give);
  return fields;
}

/// Returns a layer's fields, and its matrices apart. Those view the memory of `owner`.
nb::tuple fields_of(const attnc_layer_config& config, nb::handle owner) {
  LayerSettings settings;
  static_cast<attnc_layer_config&>(settings) = config;
  if (config.rotary_scaling)
    static_cast<attnc_rotary_scaling&>(settings.scaling) = *config.rotary_scaling;
  const nb::dict matrices;
  for (const runtime::MatrixField& field : runtime::kMatrixFields) {
    const attnc_matrix& m = config.*field.given;
    if (m.data) matrices[field.name] = view_of(m, field.is_bias, owner);
  }
  return nb::make_tuple(saved(settings), matrices);
}

nb::tuple read_model_layer(nb::pointer_and_handle<Model> model, int64_t layer, nb::handle part) {
  const LayerConfig config = [&, name = text_or_null(part)] {
    const nb::gil_scoped_release unlocked;
    return model.p->read(layer, name);
  }();
  return fields_of(config, model.h);
}

nb::tuple read_pruned(const nb::bytes& bytes, const std::string& name) try {
  auto stream = std::make_unique<std::istringstream>(std::string(bytes.c_str(), bytes.size()));
  auto* const layer = model::read_layer_file({std::move(stream), name}, {}).release();
  return fields_of(layer->config, nb::capsule(layer, [](void* owned) noexcept {
                     delete static_cast<model::LoadedLayer*>(owned);
                   }));
} catch (const model::FormatError& error) {
  throw nb::value_error(error.what());
}

nb::bytes write_pruned(const nb::dict& matrices, const nb::dict& options) {
  const std::string bytes = model::pruned_file(LayerFields(matrices, options).config);
  return nb::bytes(bytes.data(), bytes.size());
}

/// Reads the config of a model that is in memory.
void read_config(model::Config* self, const std::string& json) try {
  new (self) model::Config(model::Fields(model::Json::parse(json), "its config"));
} catch (const model::FormatError& error) {
  throw nb::value_error(error.what());
}

/// Returns each spelling of a kind of attention that the model has, as its index and its scope.
nb::dict scopes_of(const model::Config& config) {
  const nb::dict scopes;
  const std::vector<model::Part>& parts = config.family().parts;
  for (size_t n = 0; n < parts.size(); ++n) {
    if (config.flag(parts[n].only_if, true) && !config.flag(parts[n].unless))
      scopes[nb::cast(n)] = parts[n].scope;
  }
  return scopes;
}

/// Returns a layer's fields without its tensors, and where those are under its scope.
nb::dict outline_of(const model::Config& config, size_t index, int64_t layer) try {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  const model::Family& family = config.family();
  const model::Names& n = family.parts.at(index).names;
  model::Settings s(config, family.parts[index], layer);
  if (s.borrows || s.lends) throw nb::value_error("it shares its keys with another layer");
  const nb::object dict = nb::module_::import_("builtins").attr("dict");
  const nb::object inputs = s.rank > 0
                                ? dict("q"_a = (s.q_rank > 0 ? n.q_up : n.q).name,
                                       "q_down"_a = s.q_rank > 0 ? n.q_down.name : "",
                                       "kv_down"_a = n.kv_down.name, "kv_up"_a = n.kv_up.name)
                                : dict("q"_a = n.q.name, "gate"_a = n.gate.name, "k"_a = n.k.name,
                                       "v"_a = s.values_are_keys ? "" : n.v.name);
  const nb::object gains =
      dict("q_norm"_a = n.q_norm, "k_norm"_a = n.k_norm, "kv_down_norm"_a = n.kv_down_norm,
           "q_down_norm"_a = s.q_rank > 0 ? n.q_down_norm : "");
  attnc_layer_config c = s.layer_config();
  c.norm_across_heads = family.norm_across_heads ? 1 : 0;
  return nb::cast<nb::dict>(dict(
      "fields"_a = fields_of(c, nb::none())[0], "inputs"_a = inputs, "out"_a = n.out.name,
      "gains"_a = gains, "sinks"_a = n.sinks, "by_head"_a = n.by_head,
      "transposed"_a = n.transposed, "gain_offset"_a = family.gain_offset,
      "normalises_values"_a = family.normalises_values, "values_are_keys"_a = s.values_are_keys));
} catch (const model::FormatError& error) {
  throw nb::value_error(error.what());
}

/// Returns where each type of language model has its self-attention.
nb::dict text_families() {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  const nb::object record = nb::module_::import_("types").attr("SimpleNamespace");
  const nb::dict all;
  for (const model::Family& family : model::families()) {
    if (!family.has_head_tools) continue;
    const model::Part& part = family.parts.front();
    const model::Names& n = part.names;
    for (const std::string_view type : family.types) {
      all[nb::cast(type)] =
          record("part"_a = part.name, "unless"_a = part.unless, "scope"_a = part.scope,
                 "q"_a = n.q.name, "k"_a = n.k.name, "v"_a = n.v.name, "out"_a = n.out.name,
                 "by_head"_a = n.by_head, "q_up"_a = n.q_up.name, "kv_up"_a = n.kv_up.name,
                 "input_norm"_a = family.input_norm, "gain_offset"_a = family.gain_offset);
    }
  }
  return all;
}

}  // namespace

LayerFields::LayerFields(const nb::dict& fields, const nb::dict& options, nb::handle scaling) {
  const auto take = [&]<class T>(const char* key, const auto& /*kind*/, T& field,
                                 const auto& /*last*/) {
    if (!fields.contains(key)) return;
    if constexpr (std::is_pointer_v<T>) {
      field = static_cast<T>(views_.tensor(fields[key]).data);
    } else {
      field = nb::cast<T>(fields[key]);
    }
  };
  for (const runtime::MatrixField& field : runtime::kMatrixFields) {
    if (!fields.contains(field.name)) continue;
    const attnc_tensor t = views_.tensor(fields[field.name]);
    config.*field.given = {t.data, t.dtype, t.shape[2], t.shape[3], t.strides[2], t.strides[3]};
  }
  for_each_field(config, take);
  for_each_field(config.scaling, take);
  read_options(reader_, options, config);
  config.scaling.pairs = config.pairs();
  if (!scaling.is_none()) read_options(reader_, nb::cast<nb::dict>(scaling), config.scaling);
  require(scaling.is_none() || config.scaling.rope_type != 0, "rotary_scaling has no rope_type");
  if (config.scaling.rope_type != 0) config.rotary_scaling = &config.scaling;
  if (config.kv_down_weight.data) config.head_dim = config.dim();
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, const nb::bytes& folder) { new (self) Model(folder.c_str()); })
      .def("read", read_model_layer, nb::arg(), nb::arg().none());
  nb::class_<model::Config>(module, "Config")
      .def("__init__", read_config)
      .def("scopes", scopes_of)
      .def("outline", outline_of);
  module.def(
      "layer_fields",
      [](const nb::dict& fields, const nb::dict& options, nb::handle scaling) {
        LayerFields given(fields, options, scaling);
        return saved(given.config);
      },
      nb::arg(), nb::arg(), nb::arg().none());
  module.def("read_pruned", read_pruned)
      .def("write_pruned", write_pruned)
      .def("text_families", text_families);
}

}  // namespace attnc::python
