#include "compiler/lower/cutter.h"

#include <utility>

namespace attnc::compiler {

namespace ir = Halide::Internal;

Halide::Target bare_target(std::string_view architecture) {
  return Halide::Target(std::string(architecture) + "-no_runtime-no_asserts-no_bounds_query");
}

void Cutter::fix_dimension(Halide::Parameter buffer, int d, const Expr& min, const Expr& stride) {
  buffer.set_min_constraint(d, min);
  buffer.set_stride_constraint(d, stride);
  layout_.fields[buffer.name() + ".min." + std::to_string(d)] = min;
  layout_.fields[buffer.name() + ".stride." + std::to_string(d)] = stride;
}

Memory Cutter::declare(Halide::Type type, std::vector<Expr> strides, Location where) {
  where.origin = 0;
  Halide::ImageParam image(type, static_cast<int>(strides.size()) + 1, ir::unique_name('m'));
  for (int d = 0; d < image.dimensions(); ++d) {
    fix_dimension(image.parameter(), d, 0, d == 0 ? 1 : strides[d - 1]);
  }
  buffers_.emplace_back(image);
  layout_.locations[image.name()] = where;
  return {image, std::move(strides), where};
}

void Cutter::substitute_givens(ir::Function f) const {
  for (const auto& [name, callee] : ir::find_direct_calls(f)) {
    if (name == f.name()) continue;
    const auto source = givens_.find(name);
    if (source != givens_.end()) f.substitute_calls(callee, source->second.function());
    substitute_givens(source == givens_.end() ? callee : source->second.function());
  }
}

ir::Stmt Cutter::cut(const Func& f, const Memory& destination, const Region& region,
                     std::vector<Halide::Argument> scalars) {
  substitute_givens(f.function());
  Location location = destination.location;
  for (int d = 0; d < f.dimensions(); ++d) {
    const Expr stride = d == 0 ? 1 : destination.strides[d - 1];
    fix_dimension(f.output_buffer().parameter(), d, region[d].min, stride);
    f.output_buffer().dim(d).set_extent(region[d].extent);
    layout_.fields[f.name() + ".extent." + std::to_string(d)] = region[d].extent;
    location.origin += region[d].min * stride;
  }
  layout_.locations[f.name()] = location;

  scalars.insert(scalars.end(), buffers_.begin(), buffers_.end());
  const Halide::Module module =
      ir::lower({f.function()}, f.name(), target_, scalars, Halide::LinkageType::Internal);
  given(f, destination);
  return module.functions()[0].body;
}

}  // namespace attnc::compiler
