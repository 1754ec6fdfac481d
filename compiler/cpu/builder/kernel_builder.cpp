#include "compiler/cpu/builder/kernel_builder.h"

#include <cstdint>
#include <ranges>
#include <stdexcept>

#include "compiler/cpu/builder/dot_products.h"
#include "compiler/cpu/builder/gathers.h"
#include "compiler/cpu/builder/shuffles.h"

namespace attnc::compiler::cpu {

namespace ir = Halide::Internal;

Field KernelBuilder::field_at(uintptr_t address) const {
  const size_t offset = address - reinterpret_cast<uintptr_t>(args_.data());
  if (offset >= args_.size()) throw std::logic_error("a kernel reads what is not its argument");
  return {"args", offset};
}

Expr KernelBuilder::scalar(const Field& field, Halide::Type type) {
  const Halide::Parameter parameter(type, false, 0, ir::unique_name("scalar"));
  arguments_.emplace_back(parameter.name(), Halide::Argument::InputScalar, type, 0,
                          Halide::ArgumentEstimates{});
  fields_.emplace_back(parameter.name(),
                       load(type, field.base, static_cast<int>(field.offset) / type.bytes()));
  return ir::Variable::make(type, parameter.name(), parameter);
}

std::string KernelBuilder::pointer(const Field& field) {
  const int index = static_cast<int>(field.offset / sizeof(void*));
  return fields_.emplace_back(ir::unique_name("pointer"), load_pointer(field.base, index)).first;
}

Memory KernelBuilder::tile(const Field& field, std::vector<Expr> strides, Halide::Type type) {
  return cutter_.declare(type, std::move(strides), {pointer(field)});
}

Location KernelBuilder::location_of(RowTable member) {
  return {.pointer = pointer(field_of(member.table)),
          .is_row_table = true,
          .shift = member.shift ? scalar(*member.shift) : 0};
}

Memory KernelBuilder::rows(RowTable member, Halide::Type type, const Expr& width) {
  Location location = location_of(member);
  if (width.defined() && !ir::can_prove(width % lanes() == 0)) location.width = width;
  location.masks_cheaply = (target_.needs & (type.bits() == 32 ? abi::kAvx2 : abi::kAvx512)) != 0;
  return cutter_.declare(type, {row_stride_}, location);
}

Memory KernelBuilder::rows(RowTable member, Halide::Type type, Location::Blocks blocks,
                           std::vector<Expr> strides) {
  Location location = location_of(member);
  location.blocks = blocks;
  strides.emplace_back(row_stride_);
  return cutter_.declare(type, std::move(strides), location);
}

void KernelBuilder::look_ahead(const abi::Lookahead& ahead, const Expr& total_work, int streams) {
  prefetcher_ = {pointer(field_of(ahead.chunks)),
                 scalar(ahead.stride),
                 scalar(ahead.shift),
                 scalar(ahead.first),
                 scalar(ahead.count),
                 total_work,
                 streams};
}

void KernelBuilder::pace(const std::string& loop, int work) {
  if (prefetcher_) body_.back() = prefetcher_->pace(body_.back(), loop, work);
}

void KernelBuilder::shortcut_gathers() {
  for (ir::Stmt& stage : body_) stage = cpu::shortcut_gathers(stage);
}

void KernelBuilder::compute(const Func& f, const Memory& destination, const Region& region,
                            const Expr& condition) {
  Expr needed = condition;
  for (const Halide::Range& range : region) needed = needed && range.extent > 0;
  const ir::Stmt stage =
      lower_dot_products(lower_shuffles(cutter_.cut(f, destination, region, arguments_)), target_);
  body_.push_back(ir::IfThenElse::make(ir::simplify(needed), cutter_.relocated(stage)));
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
