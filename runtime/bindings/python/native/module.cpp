// attnc._native: the C API for Python. _native.pyi describes it.
#include <dlfcn.h>

#include <attnc/attnc.hpp>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/bindings/python/native/reader.h"
#include "runtime/call/library.h"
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

/// The tensors of a call to PyTorch's scaled_dot_product_attention. One that is absent, or that
/// native code cannot read, has no dimensions.
class Operands {
 public:
  Operands(nb::handle q, nb::handle k, nb::handle v, nb::handle mask)
      : q_(describe(q)),
        k_(describe(k)),
        v_(describe(v)),
        mask_(mask.is_none() ? std::nullopt : std::optional(describe(mask))) {}

  /// Whether PyTorch's function would neither cast nor broadcast them.
  bool are_aligned(bool enable_gqa) const {
    const auto is_like_queries = [&](const Described& t) {
      return t.ndim == 4 && t.dtype == q_.dtype && t.shape[0] == q_.shape[0];
    };
    if (Torch::get()->autocasts() || q_.ndim != 4 || !holds_floats(q_) || !is_like_queries(k_) ||
        !is_like_queries(v_) || (mask_ && !is_mask(*mask_)))
      return false;
    const int64_t heads = q_.shape[1];
    const int64_t kv_heads = k_.shape[1];
    return kv_heads == v_.shape[1] && (heads == kv_heads || (heads > kv_heads && enable_gqa));
  }

  /// Whether aligned tensors suit both attnc and PyTorch's fused kernel.
  bool suit_both() const {
    const auto suits = [&](const Described& t) {
      return t.shape[3] == q_.shape[3] && t.strides[3] == 1;
    };
    const auto mask_suits = [&](const Described& t) {
      return (t.ndim == 2 || t.ndim == 4) &&
             (t.dtype == q_.dtype || t.dtype == nb::dtype<float>() || t.dtype == nb::dtype<bool>());
    };
    return q_.shape[3] <= runtime::kMaxHeadDim && suits(q_) && suits(k_) && suits(v_) &&
           (!mask_ || mask_suits(*mask_));
  }

  bool has_heads_inside() const { return q_.strides[1] < q_.strides[2]; }

  /// Whether the query's axes are stored in this order, from the outermost.
  bool has_order(int first, int second, int third) const {
    const auto precedes = [&](int a, int b) {
      return q_.shape[a] == 1 || q_.shape[b] == 1 ||
             (q_.strides[a] > q_.strides[b] && q_.strides[b] > 0);
    };
    return precedes(first, second) && precedes(second, third) && precedes(first, third);
  }

 private:
  Described describe(nb::handle x) {
    const bool is_plain = Torch::get()->has_plain_type(x);
    return (is_plain ? reader_.ordinary(x) : std::nullopt).value_or(Described());
  }

  Reader reader_{nb::none(), true};
  Described q_, k_, v_;
  std::optional<Described> mask_;
};

std::optional<bool> aligned_layout(nb::handle q, nb::handle k, nb::handle v, nb::handle mask,
                                   nb::handle enable_gqa) {
  const Operands operands(q, k, v, mask);
  if (!operands.are_aligned(enable_gqa.is(Py_True))) return std::nullopt;
  return operands.has_heads_inside();
}

std::optional<int> fused_layout(nb::handle q, nb::handle k, nb::handle v, nb::handle mask,
                                bool enable_gqa) {
  const Operands operands(q, k, v, mask);
  if (!operands.are_aligned(enable_gqa) || !operands.suit_both()) return std::nullopt;
  if (operands.has_order(0, 1, 2)) return 0;
  return operands.has_order(0, 2, 1) ? 1 : 2;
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
  module.attr("max_head_dim") = runtime::kMaxHeadDim;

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
  module.def("fused_layout", fused_layout, any, any, any, any, nb::arg());
  module.def("needs_dispatcher", needs_dispatcher);
  module.def("running_target", running_target);
}
