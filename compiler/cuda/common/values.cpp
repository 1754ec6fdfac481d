#include "compiler/cuda/common/values.h"

#include <algorithm>

#include "compiler/base/params.h"
#include "dsl/scalar/storage.h"

namespace attnc::compiler::cuda {
namespace {

namespace ir = Halide::Internal;
using Halide::cast;

constexpr size_t kWord = sizeof(uint64_t);

}  // namespace

Expr View::at(const Expr& b, const Expr& h, const Expr& i) const {
  return advance(advance(advance(data, b, batch), h, head), i, row);
}

Expr View::at_flat(const Expr& n, const Expr& heads, const Expr& rows) const {
  const Expr h = quotient(n, rows);
  const Expr b = quotient(h, heads);
  return at(b, h - (b * heads), n - (h * rows));
}

Expr View::is_present() const { return is_set(data); }

Values::Values(size_t argument_bytes) : block_x_(variable()), block_y_(variable()) {
  add_words(argument_bytes);
}

size_t Values::add_words(size_t bytes) {
  const size_t start = words_.size() * kWord;
  while (words_.size() * kWord < start + bytes)
    words_.push_back(variable(Halide::UInt(64), "word"));
  return start;
}

Expr Values::variable(Halide::Type type, const std::string& name) {
  const Halide::Parameter parameter(type, false, 0, name + std::to_string(variables_.size()));
  variables_.emplace_back(parameter.name(), Halide::Argument::InputScalar, type, 0,
                          Halide::ArgumentEstimates{});
  return ir::Variable::make(type, parameter.name(), parameter);
}

Expr Values::local(Halide::Type type) { return locals_.emplace_back(variable(type)); }

Expr Values::bind(const Expr& value) {
  const auto is_used = [&](const Expr& local) { return ir::expr_uses_var(value, name_of(local)); };
  if (ir::is_const(value) || value.as<ir::Variable>() || std::ranges::any_of(locals_, is_used))
    return value;
  Expr named = variable(value.type());
  bindings_.emplace_back(name_of(named), value);
  return named;
}

Expr Values::field(Halide::Type type, size_t offset) {
  Expr bits = words_.at(offset / kWord);
  if (type.bits() == 32) bits = cast<uint32_t>(offset % kWord == 0 ? bits : bits >> 32);
  return bind(Halide::reinterpret(type, bits));
}

View Values::view(size_t offset) {
  const auto word = [&](size_t i) { return field(Halide::UInt(64), offset + (kWord * i)); };
  return {word(0), word(1), word(2), word(3)};
}

std::vector<dsl::ParamValue> Values::read_params(const std::vector<dsl::Param>& params) {
  const size_t start = add_words(param_offset(params, params.size()));
  std::vector<dsl::ParamValue> values(params.size());
  for (size_t p = 0; p < params.size(); ++p) {
    const size_t at = start + param_offset(params, p);
    const Halide::Type type = dsl::type_of(params[p].kind);
    dsl::ParamValue& value = values[p];
    if (params[p].rank == 0) {
      value.scalar = type.is_bool() ? field(Halide::Int(32), at) != 0 : field(type, at);
      continue;
    }
    const std::vector<Halide::Var> index(params[p].rank);
    for (size_t d = 0; d < index.size(); ++d) {
      value.shape.push_back(
          field(Halide::Int(32), at + offsetof(abi::Param::Array, shape) + (d * sizeof(int32_t))));
    }
    Expr flat = index.back();
    for (size_t d = 1; d < index.size(); ++d)
      flat = index.rbegin()[static_cast<int>(d)] + (flat * value.shape[d]);
    value.array(index) = load(type, advance(field(Halide::UInt(64), at), flat, type.bytes()));
  }
  return values;
}

const std::string& name_of(const Expr& variable) { return variable.as<ir::Variable>()->name; }

Expr load(Halide::Type type, const Expr& address, const Expr& wanted) {
  return ir::Call::make(type, kLoad, {address, wanted}, ir::Call::PureExtern);
}

Expr look_up(const Expr& table, const Expr& index, const Expr& readable) {
  const Expr address = select(is_set(table), advance(table, index, 4), readable) >> 2 << 2;
  return select(is_set(table), load(Halide::Int(32), address), index);
}

Expr advance(const Expr& address, const Expr& index, const Expr& stride) {
  return address + (cast<uint64_t>(cast<uint32_t>(index)) * cast<uint64_t>(stride));
}

Expr load_widened(const Expr& type, std::span<const dsl::DType> types, const Expr& address,
                  const Expr& wanted) {
  Expr value;
  for (const dsl::DType each : types) {
    const Expr is_it = types.size() == 1 ? ir::const_true() : type == static_cast<int>(each);
    const Expr guard = types.size() == 1 ? wanted : wanted && is_it;
    const Expr widened = dsl::widen(load(dsl::storage_type(each), address, guard), each);
    value = value.defined() ? select(is_it, widened, value) : widened;
  }
  return value;
}

Expr zero_or_nan(const Expr& is_zero) {
  return Halide::reinterpret<float>(select(is_zero, cast<uint32_t>(0), Expr(uint32_t{0x7FC00000})));
}

Expr size_of(const Expr& type) {
  return select(type == int{abi::kF32}, 4, type <= int{abi::kBF16}, 2, 1);
}

Expr quotient(const Expr& a, const Expr& b) {
  return cast<int32_t>(cast<uint32_t>(a) / cast<uint32_t>(b));
}

}  // namespace attnc::compiler::cuda
