// What the module needs of PyTorch, which it never links or imports.
#pragma once

#include <attnc/attnc.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnc::python {

namespace nb = nanobind;

/// Every member needs the GIL. The objects live as long as the process.
class Torch {
 public:
  /// Returns null until PyTorch has been imported.
  static const Torch* get();
  /// Returns null unless `x` is a tensor.
  static const Torch* of(nb::handle x);

  /// Whether a tracer, mode, transform or profiler is active. They see only operators. Dynamo is
  /// not among them, since it never gets here.
  bool is_watched() const;
  /// A subclass might have operators of its own.
  bool has_plain_type(nb::handle x) const {
    return x.type().is(tensor_) || x.type().is(parameter_);
  }
  /// Whether a tensor has a plain type, and memory.
  bool is_plain(nb::handle x) const;
  /// Whether it is also stored as it is read, and no autograd follows it.
  bool is_inert(nb::handle x) const;

  /// Describes a tensor without allocating. Some releases cannot, and some tensors have no memory.
  std::optional<nb::dlpack::dltensor> describe(nb::handle x) const;
  nb::object to_dlpack(nb::handle x) const { return to_dlpack_(x); }
  /// Returns an uninitialised tensor beside `like`, of its type or of float32.
  nb::object empty(nb::handle like, nb::handle shape, nb::handle strides, bool float32) const;
  bool autocasts() const { return nb::cast<bool>(is_autocast_enabled_()); }

  static bool is_cuda(nb::handle x);
  int64_t threads() const { return nb::cast<int64_t>(get_num_threads_()); }

 private:
  explicit Torch(nb::handle module);

  /// DLPack's DLPackExchangeAPI, of major version 1.
  struct Exchange {
    uint32_t major, minor;
    std::array<void*, 4> unused;
    int (*describe)(void* object, nb::dlpack::dltensor* out);
  };

  nb::object tensor_, parameter_, float32_, forward_ad_, profiler_;
  nb::object is_grad_enabled_, is_autocast_enabled_, has_storage_, get_num_threads_, to_dlpack_;
  std::vector<nb::object> watchers_;
  const Exchange* exchange_ = nullptr;
};

/// Looks for OpenMP in a library that is already loaded, and in what that depends on.
bool find_openmp(const std::string& library);

/// Uses PyTorch's OpenMP if it was found and its team is large enough. Otherwise, and always in a
/// forked child, it uses attnc's pool.
attnc_executor openmp_executor();

}  // namespace attnc::python
