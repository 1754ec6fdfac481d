// attnc._native: the C API for Python. _native.pyi describes it.
#include <dlfcn.h>

#include <attnc/attnc.hpp>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/bindings/python/native/fingerprint.h"
#include "runtime/bindings/python/native/reader.h"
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

bool needs_dispatcher(const nb::iterable& values) {
  const Torch& torch = *Torch::get();
  for (const nb::handle x : values) {
    if (Torch::of(x) && !torch.is_plain(x)) return true;
  }
  return torch.is_watched();
}

/// If PyTorch's function would neither cast nor broadcast these tensors, this returns whether it
/// would store its result with the heads inside, as the query is.
std::optional<bool> aligned_layout(nb::handle q, nb::handle k, nb::handle v, nb::handle mask,
                                   nb::handle enable_gqa) {
  const Torch& torch = *Torch::get();
  Reader reader(nb::none(), true);
  const auto describe = [&](nb::handle x) {
    return (torch.has_plain_type(x) ? reader.ordinary(x) : std::nullopt).value_or(Described());
  };
  const Described queries = describe(q);
  const Described keys = describe(k);
  const Described values = describe(v);
  const auto is_like_queries = [&](const Described& t) {
    return t.ndim == 4 && t.dtype == queries.dtype && t.shape[0] == queries.shape[0];
  };
  if (torch.autocasts() || queries.ndim != 4 || !holds_floats(queries) || !is_like_queries(keys) ||
      !is_like_queries(values) || !(mask.is_none() || is_mask(describe(mask))))
    return std::nullopt;
  const int64_t heads = queries.shape[1];
  const int64_t kv_heads = keys.shape[1];
  const bool are_grouped = heads > kv_heads && enable_gqa.is(Py_True);
  if (kv_heads != values.shape[1] || (heads != kv_heads && !are_grouped)) return std::nullopt;
  return queries.strides[1] < queries.strides[2];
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
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);  // typing.overload keeps the stock library alive past the check
  module.attr("version") = attnc_version();

  nb::class_<Library> library_class(module, "Library");
  library_class.def_static("stock", [] { return Library{&runtime::stock_library()}; })
      .def_static("load", load_library)
      .def_prop_ro("name", [](const Library& library) { return library.table->name; })
      .def_prop_ro("params", params_of);
  bind_attention(module, library_class);
  bind_caches(module, library_class);
  bind_layer(module, library_class);
  const auto any = nb::arg().none();
  module.def("aligned_layout", aligned_layout, any, any, any, any, any);
  module.def("needs_dispatcher", needs_dispatcher);
  module.def("running_target", running_target);
  module.def("fingerprint", [](const nb::ndarray<nb::ro, nb::device::cpu>& dense) {
    const nb::gil_scoped_release unlocked;
    return fingerprint(dense.data(), dense.nbytes());
  });
}
