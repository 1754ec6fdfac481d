// The C entry points of a projection by itself.
#include <attnc/attnc.h>

#include "runtime/base/error.h"
#include "runtime/base/matrix.h"
#include "runtime/base/tensor.h"
#include "runtime/call/target.h"
#include "runtime/cpu/projection/linear.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

struct attnc_projection {
  Linear linear;
  Executor executor;
  int64_t depth, width;
};

attnc_status attnc_projection_create(const attnc_matrix* weight, const attnc_options* options,
                                     attnc_projection** projection) {
  return guarded([&] {
    attnc_projection*& result = non_null(projection, "projection");
    const attnc_matrix& m = non_null(weight, "weight");
    check_matrix(m, "weight", m.rows, m.columns);
    if (wants_cuda(options)) unsupported("a projection by itself is not offered on CUDA");
    Backend backend(options);
    backend.arithmetic.reset();
    const Slice whole = {Role::proj, every_index(m.rows), every_index(m.columns)};
    result = new attnc_projection{Linear(backend, {.proj_weight = m}, {whole}), backend.executor,
                                  m.columns, m.rows};
  });
}

void attnc_projection_destroy(attnc_projection* projection) { delete projection; }

attnc_status attnc_projection_run(const attnc_projection* projection, const float* x, float* y,
                                  int64_t rows) {
  return guarded([&] {
    const attnc_projection& p = non_null(projection, "projection");
    require(0 <= rows && rows <= kMaxExtent, "rows is {}, which is out of range", rows);
    check_data(attnc_bhsd(x, ATTNC_F32, 1, 1, rows, p.depth), "x");
    check_data(attnc_bhsd(y, ATTNC_F32, 1, 1, rows, p.width), "y");
    const RowView<const float> input = {x, p.depth};
    p.linear.apply(Arithmetic::f32, {input}, {y, p.width}, rows, p.executor);
  });
}
