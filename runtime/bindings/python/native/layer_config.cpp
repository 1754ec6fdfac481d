#include "runtime/bindings/python/native/layer_config.h"

#include <array>
#include <sstream>
#include <type_traits>

#include "runtime/bindings/python/native/library.h"
#include "runtime/bindings/python/native/options.h"
#include "runtime/call/layer/roles.h"
#include "runtime/model/layer_file.h"

namespace attnc::python {
namespace {

// NOLINTNEXTLINE(bugprone-macro-parentheses): it names a member.
#define ATTNC_VISIT(field, ...) visit(#field, c.field __VA_OPT__(, ) __VA_ARGS__)

/// How long a layer's lists are. Only reading them needs this.
struct Lengths {
  int64_t pairs = 0, q_rank = 0, rank = 0;
};

/// Calls `visit(name, field)` on each number, and `visit(name, field, length)` on each list.
template <class Visit>
void for_each_field(attnc_layer_config& c, const Lengths& n, Visit visit) {
  ATTNC_VISIT(heads);
  ATTNC_VISIT(kv_heads);
  ATTNC_VISIT(head_dim);
  ATTNC_VISIT(rotary);
  ATTNC_VISIT(rotary_base);
  ATTNC_VISIT(rotary_dim);
  ATTNC_VISIT(rotary_frequencies, n.pairs);
  ATTNC_VISIT(gates, c.heads);
  ATTNC_VISIT(kept_count);
  ATTNC_VISIT(kept_heads, c.kept_count);
  ATTNC_VISIT(bidirectional);
  ATTNC_VISIT(cross);
  ATTNC_VISIT(alibi_slopes, c.heads);
  ATTNC_VISIT(sinks, c.heads);
  ATTNC_VISIT(q_norm, c.head_dim);
  ATTNC_VISIT(k_norm, c.head_dim);
  ATTNC_VISIT(norm_epsilon);
  ATTNC_VISIT(kv_down_norm, n.rank);
  ATTNC_VISIT(q_down_norm, n.q_rank);
  // A model's settings of attention go by their rows in the table of options, field by field.
  for_each_option(c, [&](const char* name, const auto& /*kind*/, auto&... fields) {
    int place = 0;
    (visit(fmt::format("{}.{}", name, place++).c_str(), fields), ...);
  });
}

template <class Visit>
void for_each_field(attnc_rotary_scaling& c, const Lengths& n, Visit visit) {
  ATTNC_VISIT(rope_type);
  ATTNC_VISIT(factor);
  ATTNC_VISIT(original_max_position_embeddings);
  ATTNC_VISIT(low_freq_factor);
  ATTNC_VISIT(high_freq_factor);
  ATTNC_VISIT(beta_fast);
  ATTNC_VISIT(beta_slow);
  ATTNC_VISIT(no_truncate);
  ATTNC_VISIT(attention_factor);
  ATTNC_VISIT(short_factor, n.pairs);
  ATTNC_VISIT(long_factor, n.pairs);
}

#undef ATTNC_VISIT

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

/// Returns a layer's fields, and its matrices apart. Those view the memory of `owner`.
nb::tuple fields_of(attnc_layer_config config, nb::handle owner) {
  const nb::dict fields;
  const auto give = [&]<class T>(const char* name, const T& field, auto... length) {
    if (field == T{}) return;
    if constexpr (std::is_pointer_v<T>) {
      fields[name] =
          nb::ndarray<nb::numpy, std::remove_pointer_t<T>>(field, {static_cast<size_t>(length)...})
              .cast(nb::rv_policy::copy);
    } else {
      fields[name] = field;
    }
  };
  const Lengths lengths = {config.rotary_dim / 2, config.q_down_weight.rows,
                           config.kv_up_weight.columns};
  for_each_field(config, lengths, give);
  if (config.rotary_scaling) {
    attnc_rotary_scaling scaling = *config.rotary_scaling;
    for_each_field(scaling, lengths, give);
  }
  const nb::dict matrices;
  for (const runtime::MatrixField& field : runtime::kMatrixFields) {
    const attnc_matrix& m = config.*field.given;
    if (m.data) matrices[field.name] = view_of(m, field.is_bias, owner);
  }
  return nb::make_tuple(fields, matrices);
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

nb::bytes write_pruned(const nb::dict& fields) {
  const std::string bytes = model::pruned_file(LayerFields(fields).config);
  return nb::bytes(bytes.data(), bytes.size());
}

/// Returns where each type of language model has its self-attention.
nb::dict text_families() {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  const nb::object record = nb::module_::import_("types").attr("SimpleNamespace");
  const nb::dict all;
  for (const model::Family& family : model::families()) {
    if (!family.reads_tokens) continue;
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

LayerFields::LayerFields(const nb::dict& fields) {
  const auto take = [&]<class T>(const char* name, T& field, auto...) {
    if (!fields.contains(name)) return;
    if constexpr (std::is_pointer_v<T>) {
      field = views.data<std::remove_pointer_t<T>>(fields[name]);
    } else {
      field = static_cast<T>(
          nb::cast<std::conditional_t<std::is_integral_v<T>, T, double>>(fields[name]));
    }
  };
  for_each_field(config, {}, take);
  for_each_field(scaling, {}, take);
  if (scaling.rope_type != 0) config.rotary_scaling = &scaling;
  for (const runtime::MatrixField& field : runtime::kMatrixFields) {
    if (fields.contains(field.name)) config.*field.given = views.matrix(fields[field.name]);
  }
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, const nb::bytes& folder) { new (self) Model(folder.c_str()); })
      .def("read", read_model_layer, nb::arg(), nb::arg().none());
  module.def("read_pruned", read_pruned)
      .def("write_pruned", write_pruned)
      .def("text_families", text_families);
}

}  // namespace attnc::python
