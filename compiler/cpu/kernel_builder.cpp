#include "compiler/cpu/kernel_builder.h"

#include <ranges>

#include "compiler/cpu/shuffles.h"

namespace attnc::compiler::cpu {

namespace ir = Halide::Internal;

Halide::Target halide_target(const CpuTarget& target) {
  return Halide::Target(std::string(target.halide) + "-no_runtime-no_asserts-no_bounds_query");
}

Expr KernelBuilder::scalar(const Field& field, Halide::Type type) {
  const Halide::Parameter parameter(type, false, 0, ir::unique_name(field.name));
  arguments_.emplace_back(parameter.name(), Halide::Argument::InputScalar, type, 0,
                          Halide::ArgumentEstimates{});
  fields_.emplace_back(parameter.name(),
                       load(type, field.base, static_cast<int>(field.offset) / type.bytes()));
  return ir::Variable::make(type, parameter.name(), parameter);
}

std::string KernelBuilder::pointer(const Field& field) {
  const int index = static_cast<int>(field.offset / sizeof(void*));
  return fields_.emplace_back(ir::unique_name(field.name), load_pointer(field.base, index)).first;
}

void KernelBuilder::fix_dimension(Halide::Parameter buffer, int d, const Expr& min,
                                  const Expr& stride) {
  buffer.set_min_constraint(d, min);
  buffer.set_stride_constraint(d, stride);
  layout_.fields[buffer.name() + ".min." + std::to_string(d)] = min;
  layout_.fields[buffer.name() + ".stride." + std::to_string(d)] = stride;
}

Memory KernelBuilder::declare(const Field& field, Halide::Type type, std::vector<Expr> strides,
                              Location where) {
  where.pointer = pointer(field);
  where.origin = 0;
  Halide::ImageParam image(type, static_cast<int>(strides.size()) + 1, ir::unique_name('m'));
  for (int d = 0; d < image.dimensions(); ++d) {
    fix_dimension(image.parameter(), d, 0, d == 0 ? 1 : strides[d - 1]);
  }
  arguments_.emplace_back(image);
  layout_.locations[image.name()] = where;
  return {image, std::move(strides), where};
}

Memory KernelBuilder::tile(const Field& field, std::vector<Expr> strides, Halide::Type type) {
  return declare(field, type, std::move(strides), {});
}

Memory KernelBuilder::rows(const Field& field, Halide::Type type, const Expr& width) {
  const bool ragged = width.defined() && !ir::can_prove(width % lanes() == 0);
  return declare(field, type, {row_stride_},
                 {.width = ragged ? width : Expr(), .is_row_table = true});
}

void KernelBuilder::look_ahead(const Field& field, const Expr& total_work) {
  const auto member = [&](size_t offset) {
    return Field{field.base, field.offset + offset, field.name};
  };
  prefetcher_ = {pointer(member(offsetof(abi::Lookahead, chunks))),
                 scalar(member(offsetof(abi::Lookahead, count))),
                 scalar(member(offsetof(abi::Lookahead, pitch))), total_work};
}

void KernelBuilder::pace(const std::string& loop, int work) {
  if (prefetcher_) body_.back() = prefetcher_->pace(body_.back(), loop, work);
}

void KernelBuilder::given(const Func& f, const Func& source) { givens_[f.name()] = source; }

void KernelBuilder::substitute_givens(ir::Function f) const {
  for (const auto& [name, callee] : ir::find_direct_calls(f)) {
    if (name == f.name()) continue;
    const auto source = givens_.find(name);
    if (source != givens_.end()) f.substitute_calls(callee, source->second.function());
    substitute_givens(source == givens_.end() ? callee : source->second.function());
  }
}

void KernelBuilder::compute(const Func& f, const Memory& destination, const Region& region,
                            const Expr& condition) {
  substitute_givens(f.function());
  Location location = destination.location;
  Expr needed = condition;
  for (int d = 0; d < f.dimensions(); ++d) {
    const Expr stride = d == 0 ? 1 : destination.strides[d - 1];
    fix_dimension(f.output_buffer().parameter(), d, region[d].min, stride);
    f.output_buffer().dim(d).set_extent(region[d].extent);
    layout_.fields[f.name() + ".extent." + std::to_string(d)] = region[d].extent;
    location.origin += region[d].min * stride;
    needed = needed && region[d].extent > 0;
  }
  layout_.locations[f.name()] = location;

  const Halide::Module module = ir::lower({f.function()}, f.name(), halide_target(target_),
                                          arguments_, Halide::LinkageType::Internal);
  const ir::Stmt body = relocate(lower_shuffles(module.functions()[0].body), layout_);
  body_.push_back(ir::IfThenElse::make(ir::simplify(needed), body));
  given(f, destination);
}

ir::LoweredFunc KernelBuilder::finish(const std::string& symbol) const {
  ir::Stmt body = ir::Block::make(body_);
  if (prefetcher_) body = prefetcher_->around(body);
  for (const auto& [name, value] : std::views::reverse(fields_)) {
    body = ir::LetStmt::make(name, value, body);
  }
  const Halide::Argument args("args", Halide::Argument::InputScalar, Halide::Handle(), 0, {});
  return {symbol, std::vector{args}, body, Halide::LinkageType::External};
}

}  // namespace attnc::compiler::cpu
