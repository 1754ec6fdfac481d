// Checks on callers' tensors, and addresses inside them.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "runtime/abi/kernel_abi.h"
#include "runtime/base/range.h"

namespace attnc::runtime {

/// Positions and their differences must fit the kernels' 32-bit integers.
inline constexpr int64_t kMaxExtent = 1'000'000'000;
inline constexpr int64_t kMaxHeads = 65536;

enum Axis : uint8_t { kBatch, kHead, kRow, kColumn };
using Shape = std::array<int64_t, 4>;

inline bool is_present(const attnc_tensor& t) { return t.dtype != ATTNC_NONE || t.data; }
inline bool is_present(const attnc_matrix& m) { return m.dtype != ATTNC_NONE || m.data; }
inline bool is_empty(const attnc_tensor& t) { return std::ranges::count(t.shape, 0) > 0; }
inline bool is_float(attnc_dtype type) { return type >= ATTNC_F32 && type <= ATTNC_BF16; }
inline abi::Type kernel_type(attnc_dtype type) { return static_cast<abi::Type>(type - ATTNC_F32); }
inline bool is_blocked(attnc_dtype type) { return type == ATTNC_Q8_0 || type == ATTNC_Q4_0; }
inline bool is_quantised(attnc_dtype type) { return type == ATTNC_I8 || is_blocked(type); }
inline float largest_finite(attnc_dtype type) { return abi::largest_finite(kernel_type(type)); }
std::string_view type_name(attnc_dtype type);

/// The bytes that a stride counts.
inline int64_t element_size(attnc_dtype type) { return unit_bytes(kernel_type(type)); }

inline int64_t stride_bytes(const attnc_tensor& t, Axis axis) {
  return t.strides[axis] * element_size(t.dtype);
}

inline int64_t row_bytes(const attnc_tensor& t) {
  return bytes_in(kernel_type(t.dtype), t.shape[kColumn]);
}

/// Whether each row ends where the next one along `axis` begins.
inline bool are_adjacent(const attnc_tensor& t, Axis axis) {
  return stride_bytes(t, axis) == row_bytes(t);
}

inline std::byte* row_of(const attnc_tensor& t, int64_t batch, int64_t head, int64_t row) {
  const int64_t offset =
      (batch * t.strides[kBatch]) + (head * t.strides[kHead]) + (row * t.strides[kRow]);
  return static_cast<std::byte*>(t.data) + (offset * element_size(t.dtype));
}

/// Returns the shape of `t` with `columns` as its last extent.
inline Shape shape_like(const attnc_tensor& t, int64_t columns) {
  return {t.shape[kBatch], t.shape[kHead], t.shape[kRow], columns};
}

inline Shape shape_of(const attnc_tensor& t) { return shape_like(t, t.shape[kColumn]); }

/// Returns `t` with a stride of 0 on each axis of extent 1, so that any index is valid there.
inline attnc_tensor broadcast(attnc_tensor t) {
  for (int a = kBatch; a <= kColumn; ++a) t.strides[a] = t.shape[a] == 1 ? 0 : t.strides[a];
  return t;
}

/// Returns a view of some heads. An absent tensor stays absent.
inline attnc_tensor some_heads(attnc_tensor t, Range heads) {
  if (!is_present(t)) return t;
  t.data = row_of(t, 0, heads.begin, 0);
  t.shape[kHead] = heads.size();
  return t;
}

/// Returns a row's only element, in an f32 tensor such as the log-sum-exp or a cache's scales.
inline float& scalar_of(const attnc_tensor& t, int64_t batch, int64_t head, int64_t row) {
  return *reinterpret_cast<float*>(row_of(t, batch, head, row));
}

void zero_rows(const attnc_tensor& t, int64_t batch, int64_t head, Range rows);

/// Fails unless keys and values may have this type, and rows of `width` are whole blocks of it.
void check_cache_type(attnc_dtype type, std::string_view name, int64_t width);

/// Fails unless the type is known and the extents and strides are in range.
void check_extents(const attnc_tensor& t, std::string_view name);
/// Calls check_extents, and also requires a last stride of 1.
void check_layout(const attnc_tensor& t, std::string_view name);
/// Checks the layout, the type and the shape, and that no two elements share an address.
void check_output(const attnc_tensor& t, std::string_view name, attnc_dtype type,
                  const Shape& shape);

/// Checks the layout, the type, the shape and the pointer.
void check_input(const attnc_tensor& t, std::string_view name, attnc_dtype type,
                 const Shape& shape);

void check_type(const attnc_tensor& t, std::string_view name, attnc_dtype type);
void check_shape(const attnc_tensor& t, std::string_view name, const Shape& shape);

/// Fails if the tensor has elements and its pointer is null or misaligned.
void check_data(const attnc_tensor& t, std::string_view name);

}  // namespace attnc::runtime
