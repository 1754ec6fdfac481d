// Python arrays as the C API's views. The package has checked their types and devices, and copied
// what it must.
#pragma once

#include <attnc/attnc.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

namespace attnc::python {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro>;

inline attnc_dtype dtype_of(const Array& array) {
  using Code = nb::dlpack::dtype_code;
  switch (static_cast<Code>(array.dtype().code)) {
    case Code::Float: return array.itemsize() == 4 ? ATTNC_F32 : ATTNC_F16;
    case Code::Bfloat:
    case Code::UInt: return ATTNC_BF16;  // NumPy cannot export bfloat16, so it comes as uint16.
    case Code::Int: return ATTNC_I8;
    case Code::Bool: return ATTNC_BOOL;
    default: return ATTNC_NONE;
  }
}

/// Missing leading axes get an extent of 1.
inline attnc_tensor tensor_of(const Array& array) {
  attnc_tensor t = {const_cast<void*>(array.data()), dtype_of(array), {1, 1, 1, 1}, {0, 0, 0, 1}};
  if (array.ndim() > 4) throw nb::value_error("an array has more than 4 dimensions");
  for (size_t from = 0, to = 4 - array.ndim(); to < 4; ++from, ++to) {
    t.shape[to] = static_cast<int64_t>(array.shape(from));
    t.strides[to] = array.stride(from);
  }
  return t;
}

/// Keeps the arrays that it has viewed alive.
class Views {
 public:
  attnc_tensor tensor(nb::handle object) { return tensor_of(hold(object)); }

  /// None gives an absent matrix.
  attnc_matrix matrix(nb::handle object) {
    if (object.is_none()) return {};
    const attnc_tensor t = tensor(object);
    return {t.data, t.dtype, t.shape[2], t.shape[3], t.strides[2], t.strides[3]};
  }

  /// Of a dense array. None gives null.
  template <class T>
  const T* data(nb::handle object) {
    return object.is_none() ? nullptr : static_cast<const T*>(hold(object).data());
  }

  const Array& hold(nb::handle object) {
    return held_.emplace_back(nb::cast<Array>(object, false));
  }

 private:
  std::vector<Array> held_;
};

}  // namespace attnc::python
