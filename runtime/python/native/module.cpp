// attnc._native: the C API for Python. _native.pyi describes it.
#include <dlfcn.h>

#include <attnc/attnc.hpp>
#include <map>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/call/param_block.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/python/native/arrays.h"
#include "runtime/python/native/fingerprint.h"
#include "runtime/python/native/layer.h"
#include "runtime/python/native/openmp.h"

namespace attnc::python {
namespace {

Library load_library(const std::string& path, const std::string& symbol) {
  void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const table = handle ? dlsym(handle, symbol.c_str()) : nullptr;
  if (!table) throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
  Options options;
  options.library = static_cast<const attnc_library*>(table);
  check(runtime::guarded([&] { const runtime::Backend usable(&options); }));
  return {options.library};
}

std::string running_target() {
  abi::Target target{};
  check(runtime::guarded([&] { target = runtime::Backend(nullptr).kernels->target; }));
  return abi::kTargetNames.at(static_cast<size_t>(target));
}

nb::dict params_of(const Library& library) {
  nb::dict params;
  for (const abi::Param& param : runtime::ParamBlock(*library.table).params()) {
    params[param.name] =
        nb::make_tuple(std::array{"bool", "int32", "float32"}.at(param.kind), param.rank);
  }
  return params;
}

/// attnc_attention_args, from a dict with the names of its fields.
struct Call {
  Call(const Library& library, const nb::dict& fields) {
    using Args = attnc_attention_args;
    static const std::map<std::string_view, attnc_tensor Args::*> kTensors = {
        {"q", &Args::q},
        {"k", &Args::k},
        {"v", &Args::v},
        {"out", &Args::out},
        {"lse", &Args::lse},
        {"mask", &Args::mask},
        {"k_scales", &Args::k_scales},
        {"v_scales", &Args::v_scales}};
    static const std::map<std::string_view, const int32_t* Args::*> kLists = {
        {"q_offsets", &Args::q_offsets},
        {"kv_lengths", &Args::kv_lengths},
        {"q_starts", &Args::q_starts},
        {"kv_starts", &Args::kv_starts},
        {"page_table", &Args::page_table}};
    for (const auto [key, value] : fields) {
      const auto name = nb::cast<std::string_view>(key);
      if (const auto tensor = kTensors.find(name); tensor != kTensors.end()) {
        args.*tensor->second = views.tensor(value);
      } else if (const auto list = kLists.find(name); list != kLists.end()) {
        args.*list->second = views.data<int32_t>(value);
      } else if (name == "params") {
        params.emplace(fill_params(library, value, views)).attach(args);
      } else {
        set_option(name, value);
      }
    }
  }

  void set_option(std::string_view name, nb::handle value) {
    if (name == "causal") {
      args.causal = nb::cast<bool>(value) ? 1 : 0;
    } else if (name == "scale") {
      args.has_scale = 1;
      args.scale = static_cast<float>(nb::cast<double>(value));
    } else if (name == "softcap") {
      args.softcap = static_cast<float>(nb::cast<double>(value));
    } else if (name == "dropout") {
      args.dropout = nb::cast<double>(value);
    } else if (name == "dropout_seed") {
      args.dropout_seed = nb::cast<uint64_t>(value);
    } else if (name == "arithmetic") {
      arithmetic = text_or_null(value);
    } else if (name == "window") {
      args.has_window = 1;
      std::tie(args.window_left, args.window_right) = nb::cast<std::pair<int64_t, int64_t>>(value);
    } else if (name == "q_offset") {
      args.has_q_offset = 1;
      args.q_offset = nb::cast<int64_t>(value);
    } else if (name == "alibi_slopes" || name == "sinks") {
      (name == "sinks" ? args.sinks : args.alibi_slopes) = views.data<float>(value);
    } else if (name == "sequences" || name == "pages_per_sequence") {
      (name == "sequences" ? args.sequences : args.pages_per_sequence) = nb::cast<int64_t>(value);
    } else {
      throw nb::key_error(std::string(name).c_str());
    }
  }

  Views views;
  std::optional<runtime::ParamBlock> params;
  AttentionArgs args;
  const char* arithmetic = nullptr;
};

void attend(const Library& library, const nb::dict& fields, int64_t threads, bool in_torch) {
  const Call call(library, fields);
  const nb::gil_scoped_release unlocked;
  attention(call.args, options_for(library, threads, in_torch, call.arithmetic));
}

/// `allocate(size)` gives the workspace, so that it comes from PyTorch's own pool.
void attend_on_gpu(const Library& library, const nb::dict& fields, const Stream& stream,
                   const nb::callable& allocate) {
  Call call(library, fields);
  call.args.stream = handle_of(stream);
  const Plan plan(call.args, options_for(library, stream));
  const size_t size = plan.workspace_size();
  plan.run(call.args, call.views.tensor(allocate(size)).data, size);
}

void attend_backward(const Library& library, const nb::dict& fields, const nb::dict& gradients,
                     int64_t threads, bool in_torch) {
  Call call(library, fields);
  const auto tensor = [&](const char* name) {
    return gradients.contains(name) ? call.views.tensor(gradients[name]) : attnc_tensor{};
  };
  GradientArgs g;
  g.d_out = tensor("d_out");
  g.d_lse = tensor("d_lse");
  g.d_q = tensor("d_q");
  g.d_k = tensor("d_k");
  g.d_v = tensor("d_v");
  g.d_mask = tensor("d_mask");
  g.d_sinks = static_cast<float*>(tensor("d_sinks").data);
  const nb::gil_scoped_release unlocked;
  const Plan plan(call.args, options_for(library, threads, in_torch, call.arithmetic));
  with_workspace(plan.backward_workspace_size(), [&](void* workspace, size_t size) {
    plan.run_backward(call.args, g, workspace, size);
  });
}

/// Attention with no options, on arrays that the package has not checked.
bool try_attend(const Library& library, const Array& q, const Array& k, const Array& v,
                const Array& out, bool causal, int64_t threads, bool in_torch) {
  if (!is_plain(q) || !is_plain(k) || !is_plain(v)) return false;
  AttentionArgs args;
  args.q = tensor_of(q);
  args.k = tensor_of(k);
  args.v = tensor_of(v);
  args.out = tensor_of(out);
  args.causal = causal ? 1 : 0;
  const Options options = options_for(library, threads, in_torch);
  const nb::gil_scoped_release unlocked;
  const attnc_status status = attnc_attention(&args, &options);
  if (status == ATTNC_INTERRUPTED) throw Error(status);
  return status == ATTNC_OK;
}

std::string describe(const Library& library, const nb::dict& fields,
                     const std::optional<Stream>& stream) {
  const Call call(library, fields);
  const Options options =
      stream ? options_for(library, *stream) : options_for(library, 1, false, call.arithmetic);
  return Plan(call.args, options).describe();
}

void write_weights(const Library& library, const nb::dict& fields, nb::handle weights,
                   nb::handle heads, nb::handle rows, int64_t threads, bool in_torch) {
  Call call(library, fields);
  WeightsArgs selection;
  selection.weights = call.views.tensor(weights);
  selection.heads = call.views.data<int32_t>(heads);
  selection.rows = call.views.data<int32_t>(rows);
  const nb::gil_scoped_release unlocked;
  attention_weights(call.args, selection, options_for(library, threads, in_torch));
}

void write_statistics(const Library& library, const nb::dict& fields, const nb::dict& outputs,
                      int64_t threads, bool in_torch) {
  Call call(library, fields);
  const StatisticsArgs statistics = statistics_of(outputs, call.views);
  const nb::gil_scoped_release unlocked;
  attention_statistics(call.args, statistics, options_for(library, threads, in_torch));
}

void merge_parts(const nb::list& outs, const nb::list& lses, nb::handle out, nb::handle lse,
                 int64_t threads, bool in_torch) {
  Views views;
  std::vector<attnc_tensor> out_views(outs.size());
  std::vector<attnc_tensor> lse_views(outs.size());
  for (size_t p = 0; p < outs.size(); ++p) {
    out_views[p] = views.tensor(outs[p]);
    lse_views[p] = views.tensor(lses[p]);
  }
  MergeArgs args;
  args.parts = std::ssize(out_views);
  args.outs = out_views.data();
  args.lses = lse_views.data();
  args.out = views.tensor(out);
  args.lse = views.tensor(lse);
  const nb::gil_scoped_release unlocked;
  merge(args, options_for({}, threads, in_torch));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (error.status() == ATTNC_INTERRUPTED) {
      restore_interruption();
      return;
    }
    const std::array types = {PyExc_ValueError, PyExc_ValueError, PyExc_MemoryError,
                              PyExc_RuntimeError, PyExc_RuntimeError};
    PyErr_SetString(types.at(error.status() - ATTNC_INVALID_ARGUMENT), error.what());
  }
}

}  // namespace
}  // namespace attnc::python

NB_MODULE(_native, module) {      // NOLINT(performance-unnecessary-value-param)
  using namespace attnc;          // NOLINT(google-build-using-namespace)
  using namespace attnc::python;  // NOLINT(google-build-using-namespace)
  const nb::arg plain;
  const auto exact = nb::arg().noconvert();
  const auto optional = nb::arg().none();
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);  // typing.overload keeps the stock library alive past the check
  module.attr("version") = attnc_version();

  nb::class_<Library> library_class(module, "Library");
  library_class.def_static("stock", [] { return Library{&runtime::stock_library()}; })
      .def_static("load", load_library)
      .def_prop_ro("name", [](const Library& library) { return library.table->name; })
      .def_prop_ro("params", params_of)
      .def("attend", attend)
      .def("attend_backward", attend_backward)
      .def("try_attend", try_attend, exact, exact, exact, exact, plain, plain, plain)
      .def("attend_on_gpu", attend_on_gpu)
      .def("describe", describe, plain, optional)
      .def("attention_weights", write_weights, plain, plain, optional, optional, plain, plain)
      .def("attention_statistics", write_statistics);
  bind_layer(module, library_class);
  module.def("merge", merge_parts);
  module.def("running_target", running_target);
  module.def("find_openmp", find_openmp);
  module.def("fingerprint", [](const nb::ndarray<nb::ro, nb::device::cpu>& dense) {
    const nb::gil_scoped_release unlocked;
    return fingerprint(dense.data(), dense.nbytes());
  });
}
