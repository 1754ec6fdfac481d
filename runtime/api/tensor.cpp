// The C functions that describe dense tensors and matrices.
#include <attnc/attnc.h>

#include <cstdint>

#include "runtime/base/tensor.h"

namespace {

// The product wraps on absurd extents, which every call then refuses.
int64_t times(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * b); }

/// What a dense row adds to a stride.
int64_t row_stride(attnc_dtype dtype, int64_t dim) {
  using namespace attnc;  // NOLINT(google-build-using-namespace)
  if (!runtime::is_blocked(dtype)) return dim;
  return times(dim / abi::kBlock, bytes_in(runtime::kernel_type(dtype), abi::kBlock));
}

}  // namespace

attnc_tensor attnc_bhsd(const void* data, attnc_dtype dtype, int64_t batch, int64_t heads,
                        int64_t length, int64_t dim) {
  const int64_t row = row_stride(dtype, dim);
  const int64_t head = times(length, row);
  return {const_cast<void*>(data),
          dtype,
          {batch, heads, length, dim},
          {times(heads, head), head, row, 1}};
}

attnc_tensor attnc_bshd(const void* data, attnc_dtype dtype, int64_t batch, int64_t length,
                        int64_t heads, int64_t dim) {
  const int64_t head = row_stride(dtype, dim);
  const int64_t row = times(heads, head);
  return {const_cast<void*>(data),
          dtype,
          {batch, heads, length, dim},
          {times(length, row), head, row, 1}};
}

attnc_matrix attnc_dense(const void* data, attnc_dtype dtype, int64_t rows, int64_t columns) {
  return {data, dtype, rows, columns, columns, 1};
}
