// attnc._native: the C API for Python. _native.pyi describes it.
#include <dlfcn.h>

#include <attnc/attnc.hpp>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/bindings/python/native/caches.h"
#include "runtime/bindings/python/native/call.h"
#include "runtime/bindings/python/native/fingerprint.h"
#include "runtime/bindings/python/native/layer.h"
#include "runtime/bindings/python/native/openmp.h"
#include "runtime/bindings/python/native/quick_call.h"
#include "runtime/call/param_block.h"
#include "runtime/cpu/dispatch.h"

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
  const runtime::ParamBlock block(*library.table);
  for (const abi::Param& param : block.params()) {
    params[param.name] =
        nb::make_tuple(std::array{"bool", "int32", "float32"}.at(param.kind), param.rank);
  }
  return params;
}

bool attend(const Library& library, const nb::dict& fields, int64_t threads, bool in_torch) {
  const Call call(library, fields);
  if (may_overwrite_input(call.args)) return false;
  const nb::gil_scoped_release unlocked;
  attention(call.args, options_for(library, threads, in_torch, call.arithmetic));
  return true;
}

/// `allocate(size)` gives the workspace, so that it comes from PyTorch's own pool.
bool attend_on_gpu(const Library& library, const nb::dict& fields, const Stream& stream,
                   const nb::callable& allocate) {
  Call call(library, fields);
  if (may_overwrite_input(call.args)) return false;
  call.args.stream = handle_of(stream);
  const Plan plan(call.args, options_for(library, stream));
  const size_t size = plan.workspace_size();
  plan.run(call.args, call.views.tensor(allocate(size)).data, size);
  return true;
}

/// attnc_gradient_args, from a dict.
struct Gradients {
  Gradients(const nb::dict& given, Views& views) {
    const auto tensor = [&](const char* name) {
      return given.contains(name) ? views.tensor(given[name]) : attnc_tensor{};
    };
    args.d_out = tensor("d_out");
    args.d_lse = tensor("d_lse");
    args.d_q = tensor("d_q");
    args.d_k = tensor("d_k");
    args.d_v = tensor("d_v");
    args.d_mask = tensor("d_mask");
    args.d_sinks = static_cast<float*>(tensor("d_sinks").data);
    for (const auto [key, value] : given) {
      constexpr std::string_view kPrefix = "d_params.";
      if (!nb::cast<std::string_view>(key).starts_with(kPrefix)) continue;
      d_params.push_back({nb::cast<const char*>(key) + kPrefix.size(),
                          static_cast<float*>(views.tensor(value).data)});
    }
    args.d_params = d_params.data();
    args.d_param_count = std::ssize(d_params);
  }

  GradientArgs args;
  std::vector<attnc_param_gradient> d_params;
};

void attend_backward(const Library& library, const nb::dict& fields, const nb::dict& gradients,
                     int64_t threads, bool in_torch) {
  Call call(library, fields);
  const Gradients g(gradients, call.views);
  const nb::gil_scoped_release unlocked;
  const Plan plan(call.args, options_for(library, threads, in_torch, call.arithmetic));
  with_workspace(
      plan.backward_workspace_size(call.args, g.args),
      [&](void* workspace, size_t size) { plan.run_backward(call.args, g.args, workspace, size); });
}

void attend_backward_on_gpu(const Library& library, const nb::dict& fields,
                            const nb::dict& gradients, const Stream& stream,
                            const nb::callable& allocate) {
  Call call(library, fields);
  const Gradients g(gradients, call.views);
  call.args.stream = handle_of(stream);
  const Plan plan(call.args, options_for(library, stream));
  const size_t size = plan.backward_workspace_size(call.args, g.args);
  plan.run_backward(call.args, g.args, call.views.tensor(allocate(size)).data, size);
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
                 int64_t threads, bool in_torch, const std::optional<Stream>& stream) {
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
  if (stream) args.stream = handle_of(*stream);
  const nb::gil_scoped_release unlocked;
  merge(args, stream ? options_for({}, *stream) : options_for({}, threads, in_torch));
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
    // A message may quote a file, which need not be UTF-8.
    const nb::object message = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
    PyErr_SetObject(types.at(error.status() - ATTNC_INVALID_ARGUMENT), message.ptr());
  }
}

}  // namespace
}  // namespace attnc::python

NB_MODULE(_native, module) {      // NOLINT(performance-unnecessary-value-param)
  using namespace attnc;          // NOLINT(google-build-using-namespace)
  using namespace attnc::python;  // NOLINT(google-build-using-namespace)
  const nb::arg plain;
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
      .def("try_attend", try_attend, plain, plain, plain, plain, plain, optional, plain, plain,
           plain)
      .def("attend_on_gpu", attend_on_gpu)
      .def("attend_backward_on_gpu", attend_backward_on_gpu)
      .def("describe", describe, plain, optional)
      .def("attention_weights", write_weights, plain, plain, optional, optional, plain, plain)
      .def("attention_statistics", write_statistics);
  bind_caches(module, library_class);
  bind_layer(module, library_class);
  module.def("merge", merge_parts, plain, plain, plain, plain, plain, plain, optional);
  module.def("running_target", running_target);
  module.def("find_openmp", find_openmp);
  module.def("fingerprint", [](const nb::ndarray<nb::ro, nb::device::cpu>& dense) {
    const nb::gil_scoped_release unlocked;
    return fingerprint(dense.data(), dense.nbytes());
  });
}
