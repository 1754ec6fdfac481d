// The product of the layer's projections, on weights that were packed into strips.
#include "compiler/cpu/kernels.h"
#include "compiler/cpu/operands.h"
#include "dsl/layer.h"

namespace attnc::compiler::cpu {

void project(KernelBuilder& k, RegisterTile tile, dsl::DType type) {
  const Expr depth = k.scalar(ATTNC_ARG(ProjectArgs, depth));
  const Expr width = k.scalar(ATTNC_ARG(ProjectArgs, width));
  const Expr row_count = k.scalar(ATTNC_ARG(ProjectArgs, rows));
  const Memory input = k.rows(ATTNC_ARG(ProjectArgs, input), Halide::Float(32));
  const Memory prior = k.rows(ATTNC_ARG(ProjectArgs, prior), Halide::Float(32), width);
  const Memory output = k.rows(ATTNC_ARG(ProjectArgs, output), Halide::Float(32), width);
  const Func weights = from_strips(k, ATTNC_ARG(ProjectArgs, weights),
                                   k.scalar(ATTNC_ARG(ProjectArgs, strip_depth)), type);

  // A row's tile depends on the batch, so all tiles must round alike. LLVM keeps a chain of fused
  // multiply-adds in order, but regroups plain additions.
  const int unrolled = k.target().fused_multiply_add ? kUnrolled : 1;

  // One or two rows take many strips at once, since memory serves several streams faster than one.
  for (const Span& rows : cover_rows(row_count, tile.rows)) {
    for (const Span& columns :
         cover(vectors_in(width, k.lanes()), widened_for(tile, rows.step), {tile.vectors, 1})) {
      const dsl::Projection p(depth);
      k.given(p.input, input);
      k.given(p.weight, weights);
      k.given(p.prior, prior);
      schedule_outer_product(p.result, p.product, {rows.step, columns.step}, k.lanes(), unrolled);
      k.compute(p.result, output, {columns.range(k.lanes()), rows.range()});
    }
  }
}

}  // namespace attnc::compiler::cpu
