#include "runtime/base/matrix.h"

#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {

std::vector<int64_t> every_index(int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

void check_matrix(const attnc_matrix& m, std::string_view name, int64_t rows, int64_t columns) {
  require(is_float(m.dtype), "{} is {}, but it must be f32, f16 or bf16", name, type_name(m.dtype));
  require(m.rows == rows && m.columns == columns, "{} has shape [{}, {}], but it must be [{}, {}]",
          name, m.rows, m.columns, rows, columns);
  const attnc_tensor view = {const_cast<void*>(m.data),
                             m.dtype,
                             {1, 1, rows, columns},
                             {0, 0, m.row_stride, m.column_stride}};
  check_extents(view, name);
  check_data(view, name);
}

}  // namespace attnc::runtime
