// Python arrays as the C API's views.
#pragma once

#include <attnc/attnc.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

#include "runtime/base/tensor.h"

namespace attnc::python {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro>;
using Described = nb::dlpack::dltensor;

inline attnc_dtype dtype_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  switch (static_cast<Code>(type.code)) {
    case Code::Float: return type.bits == 32 ? ATTNC_F32 : ATTNC_F16;
    case Code::Bfloat:
    case Code::UInt: return ATTNC_BF16;  // NumPy cannot export bfloat16, so it comes as uint16.
    case Code::Int: return ATTNC_I8;
    case Code::Bool: return ATTNC_BOOL;
    default: return ATTNC_NONE;
  }
}

inline bool holds_floats(const Described& t) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(t.dtype.code);
  return t.dtype == nb::dtype<float>() ||
         (t.dtype.bits == 16 && (code == Code::Float || code == Code::Bfloat));
}

inline bool is_mask(const Described& t) { return holds_floats(t) || t.dtype == nb::dtype<bool>(); }

inline Described described(const Array& array) {
  return {.data = const_cast<void*>(array.data()),
          .device = {array.device_type(), 0},
          .ndim = static_cast<int32_t>(array.ndim()),
          .dtype = array.dtype(),
          .shape = const_cast<int64_t*>(array.shape_ptr()),
          .strides = const_cast<int64_t*>(array.stride_ptr())};
}

/// Missing leading axes get an extent of 1.
inline attnc_tensor tensor_of(const Described& array) {
  attnc_tensor t = {array.data, dtype_of(array.dtype), {1, 1, 1, 1}, {0, 0, 0, 1}};
  if (array.ndim > 4) throw nb::value_error("an array has more than 4 dimensions");
  std::copy_n(array.shape, array.ndim, &t.shape[4 - array.ndim]);
  std::copy_n(array.strides, array.ndim, &t.strides[4 - array.ndim]);
  return t;
}

/// Returns a view of [batch, heads, length] as rows of one element.
inline attnc_tensor as_column(const attnc_tensor& t) {
  return {t.data,
          t.dtype,
          {t.shape[1], t.shape[2], t.shape[3], 1},
          {t.strides[1], t.strides[2], t.strides[3], 1}};
}

inline int64_t block_bytes(attnc_dtype type) {
  return bytes_in(runtime::kernel_type(type), abi::kBlock);
}

/// Returns a view of rows of bytes as the blocks of `type`, of which they hold a whole number.
inline attnc_tensor as_blocks(attnc_tensor bytes, attnc_dtype type) {
  bytes.dtype = type;
  bytes.shape[3] = bytes.shape[3] / block_bytes(type) * abi::kBlock;
  return bytes;
}

/// Views arrays that the package has checked and exported, and keeps them alive.
class Views {
 public:
  attnc_tensor tensor(nb::handle object) {
    return tensor_of(described(held_.emplace_back(nb::cast<Array>(object, false))));
  }

  /// Takes an array that nothing has checked, which DLPack may be unable to describe.
  std::optional<Described> try_hold(nb::handle object) {
    if (!nb::try_cast(object, held_.emplace_back(), false)) return std::nullopt;
    return described(held_.back());
  }

 private:
  std::vector<Array> held_;
};

}  // namespace attnc::python
