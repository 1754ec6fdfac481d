// The C functions that describe dense tensors and matrices.
#include <attnc/attnc.h>

#include <cstdint>

namespace {

// The product wraps on absurd extents, which every call then refuses.
int64_t times(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * b); }

}  // namespace

attnc_tensor attnc_bhsd(const void* data, attnc_dtype dtype, int64_t batch, int64_t heads,
                        int64_t length, int64_t dim) {
  const int64_t head = times(length, dim);
  return {const_cast<void*>(data),
          dtype,
          {batch, heads, length, dim},
          {times(heads, head), head, dim, 1}};
}

attnc_tensor attnc_bshd(const void* data, attnc_dtype dtype, int64_t batch, int64_t length,
                        int64_t heads, int64_t dim) {
  const int64_t row = times(heads, dim);
  return {const_cast<void*>(data),
          dtype,
          {batch, heads, length, dim},
          {times(length, row), dim, row, 1}};
}

attnc_matrix attnc_dense(const void* data, attnc_dtype dtype, int64_t rows, int64_t columns) {
  return {data, dtype, rows, columns, columns, 1};
}
