#include "runtime/bindings/python/native/torch.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <filesystem>
#include <utility>

namespace attnc::python {
namespace {

/// Looking an attribute up by an interned name takes half as long.
nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

bool is_true(const nb::object& x) { return x.ptr() == Py_True || nb::bool_(x); }

}  // namespace

Torch::Torch(nb::handle module)
    : tensor_(module.attr("Tensor")),
      parameter_(module.attr("nn").attr("Parameter")),
      float32_(module.attr("float32")),
      forward_ad_(module.attr("autograd").attr("forward_ad")),
      profiler_(module.attr("autograd").attr("profiler")),
      is_grad_enabled_(module.attr("is_grad_enabled")),
      is_autocast_enabled_(module.attr("_C").attr("_is_any_autocast_enabled")),
      has_storage_(module.attr("_C").attr("_has_storage")),
      get_num_threads_(module.attr("get_num_threads")),
      to_dlpack_(module.attr("utils").attr("dlpack").attr("to_dlpack")) {
  // PyTorch has no public way to ask these.
  for (const char* name : {"_len_torch_dispatch_stack", "_is_torch_function_mode_enabled",
                           "_are_functorch_transforms_active", "_is_tracing"})
    watchers_.emplace_back(module.attr("_C").attr(name));
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(tensor_, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) != 0) {
    const auto* const api = static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (api->major == 1 && api->describe) exchange_ = api;
  }
  const nb::bytes file(nb::module_::import_("os").attr("fsencode")(module.attr("__file__")));
  find_openmp(std::filesystem::path(file.c_str()).replace_filename("lib/libtorch_cpu.so"));
}

const Torch* Torch::get() {
  static const Torch* found = nullptr;
  static const nb::handle kName = interned("torch");
  if (found) return found;
  const nb::object module = nb::steal(PyImport_GetModule(kName.ptr()));
  if (module.is_valid() && !module.is_none()) found = new Torch(module);
  return found;
}

const Torch* Torch::of(nb::handle x) {
  const Torch* const torch = get();
  auto* const type = torch ? reinterpret_cast<PyTypeObject*>(torch->tensor_.ptr()) : nullptr;
  return type && PyObject_TypeCheck(x.ptr(), type) ? torch : nullptr;
}

bool Torch::is_watched() const {
  static const nb::handle kIsProfiling = interned("_is_profiler_enabled");
  return std::ranges::any_of(watchers_, [](nb::handle ask) { return is_true(ask()); }) ||
         is_true(profiler_.attr(kIsProfiling));
}

bool Torch::is_plain(nb::handle x) const {
  static const nb::handle kIsMeta = interned("is_meta");
  return has_plain_type(x) && !is_true(x.attr(kIsMeta)) && is_true(has_storage_(x));
}

bool Torch::is_inert(nb::handle x) const {
  static const nb::handle kRequiresGrad = interned("requires_grad");
  static const nb::handle kIsNeg = interned("is_neg");
  static const nb::handle kDualLevel = interned("_current_level");
  return is_plain(x) && !(is_true(x.attr(kRequiresGrad)) && is_true(is_grad_enabled_())) &&
         !is_true(x.attr(kIsNeg)()) && nb::cast<int>(forward_ad_.attr(kDualLevel)) < 0;
}

nb::object Torch::empty(nb::handle like, nb::handle shape, nb::handle strides, bool float32) const {
  static const nb::handle kEmpty = interned("new_empty_strided");
  return float32 ? like.attr(kEmpty)(shape, strides, nb::arg("dtype") = float32_)
                 : like.attr(kEmpty)(shape, strides);
}

std::optional<nb::dlpack::dltensor> Torch::describe(nb::handle x) const {
  nb::dlpack::dltensor described;
  if (!exchange_ || exchange_->describe(x.ptr(), &described) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  described.data = static_cast<char*>(described.data) + std::exchange(described.byte_offset, 0);
  return described;
}

bool Torch::is_cuda(nb::handle x) {
  static const nb::handle kIsCuda = interned("is_cuda");
  return of(x) && is_true(x.attr(kIsCuda));
}

}  // namespace attnc::python
