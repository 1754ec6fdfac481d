#include "compiler/cuda/mlir/scalars.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace attnc::compiler::cuda {
namespace {

namespace arith = mlir::arith;
namespace ir = Halide::Internal;
using ir::Call;
using ir::IRNodeType;
using mlir::Value;

/// LLVM has no intrinsic for this instruction.
constexpr const char* kRoughTanh = "tanh.approx.f32";

[[noreturn]] void unknown(const Expr& expression) {
  std::ostringstream text;
  text << "there is no MLIR for " << expression;
  throw std::logic_error(text.str());
}

/// Operands are emitted in order, so that the same input gives the same IR from any C++ compiler.
template <class Op>
Value binary(Scalars& scalars, tile::Builder& b, const Expr& x, const Expr& y) {
  const Value first = scalars.emit(x);
  return b.createOrFold<Op>(first, scalars.emit(y));
}

template <class Node>
std::pair<Expr, Expr> operands_of(const Expr& expression) {
  return {expression.as<Node>()->a, expression.as<Node>()->b};
}

}  // namespace

Expr fast_exp2(const Expr& x) {
  return Call::make(x.type(), "nvvm.ex2.approx.ftz", {x}, Call::PureExtern);
}
Expr fast_reciprocal(const Expr& x) {
  return Call::make(x.type(), "nvvm.rcp.approx.ftz.f", {x}, Call::PureExtern);
}
Expr rough_tanh(const Expr& x) { return Call::make(x.type(), kRoughTanh, {x}, Call::PureExtern); }

mlir::Type Scalars::type_of(Halide::Type type) {
  if (!type.is_float()) return b_.getIntegerType(type.bits());
  if (type.is_bfloat()) return b_.getBF16Type();
  return type.bits() == 16 ? b_.getF16Type() : b_.getF32Type();
}

Value Scalars::variable(const std::string& name) {
  if (const auto found = variables_.find(name); found != variables_.end()) return found->second;
  const auto binding =
      std::ranges::find(values_.bindings(), name, [](const auto& b) { return b.first; });
  if (binding == values_.bindings().end()) throw std::logic_error(name + " has no value");
  const mlir::OpBuilder::InsertionGuard guard(b_);
  if (prologue_end_) b_.setInsertionPoint(prologue_end_);
  return variables_[name] = emit(binding->second);
}

Value Scalars::with(const std::vector<std::string>& names, const std::vector<Expr>& values,
                    const Expr& body) {
  std::vector<Value> swapped(names.size());
  for (size_t i = 0; i < names.size(); ++i) swapped[i] = emit(values[i]);
  const auto swap = [&] {
    for (size_t i = 0; i < names.size(); ++i) std::swap(variables_[names[i]], swapped[i]);
  };
  swap();
  const Value result = emit(body);
  swap();
  return result;
}

template <class Real, class Integer, class Node>
Value Scalars::arithmetic(const Expr& expression) {
  const auto [x, y] = operands_of<Node>(expression);
  if (!x.type().is_float()) return binary<Integer>(*this, b_, x, y);
  const Value first = emit(x);
  return Real::create(b_, first, emit(y), arith::FastMathFlags::contract);
}

// Integer division must be unsigned. As in Halide, a zero divisor gives 0.
Value Scalars::divide(const Expr& a, const Expr& b) {
  if (a.type().is_int()) unknown(a / b);
  const Value x = emit(a);
  const Value y = emit(b);
  if (a.type().is_float()) return arith::DivFOp::create(b_, x, y);
  const Value zero = emit(ir::make_zero(b.type()));
  const Value safe = b_.createOrFold<arith::MaxUIOp>(y, emit(ir::make_one(b.type())));
  const Value is_zero = b_.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::eq, y, zero);
  return b_.createOrFold<arith::SelectOp>(is_zero, zero, b_.createOrFold<arith::DivUIOp>(x, safe));
}

// If either float is NaN, the result is `b`. The CPU does the same, and dsl::at_least relies on it.
Value Scalars::extremum(const Expr& a, const Expr& b, bool greatest) {
  const std::vector names = {ir::unique_name('a'), ir::unique_name('b')};
  const Expr x = ir::Variable::make(a.type(), names[0]);
  const Expr y = ir::Variable::make(b.type(), names[1]);
  return with(names, {a, b}, ir::Select::make(greatest ? y < x : x < y, x, y));
}

Value Scalars::compare(const Expr& a, const Expr& b, IRNodeType relation) {
  using Real = arith::CmpFPredicate;
  using Integer = arith::CmpIPredicate;
  const bool is_signed = a.type().is_int();
  const std::map<IRNodeType, std::pair<Real, Integer>> predicates = {
      {IRNodeType::EQ, {Real::OEQ, Integer::eq}},
      {IRNodeType::NE, {Real::UNE, Integer::ne}},
      {IRNodeType::LT, {Real::OLT, is_signed ? Integer::slt : Integer::ult}},
      {IRNodeType::LE, {Real::OLE, is_signed ? Integer::sle : Integer::ule}}};
  const auto [real, integer] = predicates.at(relation);
  const Value x = emit(a);
  const Value y = emit(b);
  if (a.type().is_float()) return arith::CmpFOp::create(b_, real, x, y);
  return b_.createOrFold<arith::CmpIOp>(integer, x, y);
}

Value Scalars::cast(const Expr& value, Halide::Type to) {
  const Halide::Type from = value.type();
  const mlir::Type type = type_of(to);
  const Value x = emit(value);
  if (x.getType() == type) return x;
  if (from.is_float() && to.is_float()) {
    if (to.bits() > from.bits()) return arith::ExtFOp::create(b_, type, x);
    return arith::TruncFOp::create(b_, type, x);
  }
  if (from.is_float()) return arith::FPToSIOp::create(b_, type, x);
  if (to.is_float()) {
    if (from.is_int()) return arith::SIToFPOp::create(b_, type, x);
    return arith::UIToFPOp::create(b_, type, x);
  }
  if (to.bits() < from.bits()) return b_.createOrFold<arith::TruncIOp>(type, x);
  return from.is_int() ? b_.createOrFold<arith::ExtSIOp>(type, x)
                       : b_.createOrFold<arith::ExtUIOp>(type, x);
}

Value Scalars::load(const Call& op) {
  const Value pointer = tile::pointer_to(b_, emit(op.args[0]));
  const auto read = [&]() -> Value {
    return mlir::LLVM::LoadOp::create(b_, type_of(op.type), pointer, op.type.bytes());
  };
  if (ir::is_const_one(op.args[1])) return read();
  auto branch =
      mlir::scf::IfOp::create(b_, type_of(op.type), emit(op.args[1]), /*withElseRegion=*/true);
  const mlir::OpBuilder::InsertionGuard guard(b_);
  b_.setInsertionPointToEnd(branch.thenBlock());
  mlir::scf::YieldOp::create(b_, read());
  b_.setInsertionPointToEnd(branch.elseBlock());
  mlir::scf::YieldOp::create(b_, emit(ir::make_zero(op.type)));
  return branch.getResult(0);
}

Value Scalars::bitwise(const Call& op) {
  const Expr& x = op.args.front();
  const Expr& y = op.args.back();
  if (op.is_intrinsic(Call::bitwise_and)) return binary<arith::AndIOp>(*this, b_, x, y);
  if (op.is_intrinsic(Call::bitwise_or)) return binary<arith::OrIOp>(*this, b_, x, y);
  if (op.is_intrinsic(Call::bitwise_xor)) return binary<arith::XOrIOp>(*this, b_, x, y);
  if (op.is_intrinsic(Call::shift_left)) return binary<arith::ShLIOp>(*this, b_, x, y);
  if (!op.is_intrinsic(Call::shift_right)) unknown(&op);
  return x.type().is_int() ? binary<arith::ShRSIOp>(*this, b_, x, y)
                           : binary<arith::ShRUIOp>(*this, b_, x, y);
}

Value Scalars::call(const Call& op) {
  const auto intrinsic = [&](const std::string& name) {
    std::vector<Value> operands(op.args.size());
    std::ranges::transform(op.args, operands.begin(), [&](const Expr& x) { return emit(x); });
    return tile::intrinsic(b_, name, type_of(op.type), operands);
  };
  if (op.call_type == Call::Halide) {
    const ir::Function f =
        givens_.contains(op.name) ? givens_.at(op.name).function() : ir::Function(op.func);
    return with(f.args(), op.args, f.values().front());
  }
  if (op.name == kLoad) return load(op);
  if (op.name == kRoughTanh)
    return tile::assembly(b_, op.name + " $0, $1;", "=f,f", emit(op.args[0]), type_of(op.type));
  if (op.call_type == Call::PureExtern) return intrinsic(op.name.substr(0, op.name.find("_f32")));
  if (op.is_intrinsic(Call::strict_max)) return extremum(op.args[0], op.args[1], true);
  if (op.is_strict_float_intrinsic()) {
    // MLIR reorders no arithmetic here, so a strict operation only has to be kept from fusing.
    const Value value = emit(ir::unstrictify_float(&op));
    if (op.is_intrinsic({Call::strict_add, Call::strict_sub, Call::strict_mul}))
      value.getDefiningOp()->setAttr(
          "fastmath", b_.getAttr<arith::FastMathFlagsAttr>(arith::FastMathFlags::none));
    return value;
  }
  if (!op.is_intrinsic(Call::abs)) return bitwise(op);
  if (op.type.is_float()) return intrinsic("fabs");
  const Value x = emit(op.args[0]);
  return arith::MaxSIOp::create(b_, x, arith::SubIOp::create(b_, emit(ir::make_zero(op.type)), x));
}

Value Scalars::emit(const Expr& e) {
  const mlir::Type type = type_of(e.type());
  const auto constant = [&](mlir::TypedAttr value) { return arith::ConstantOp::create(b_, value); };
  const auto integer = [&](uint64_t bits) {
    return constant(b_.getIntegerAttr(type, llvm::APInt(64, bits).trunc(e.type().bits())));
  };
  const auto relate = [&](const std::pair<Expr, Expr>& x, IRNodeType relation,
                          bool reversed = false) {
    return reversed ? compare(x.second, x.first, relation) : compare(x.first, x.second, relation);
  };
  switch (e.node_type()) {
    case IRNodeType::IntImm: return integer(e.as<ir::IntImm>()->value);
    case IRNodeType::UIntImm: return integer(e.as<ir::UIntImm>()->value);
    case IRNodeType::FloatImm: return constant(b_.getFloatAttr(type, e.as<ir::FloatImm>()->value));
    case IRNodeType::Variable: return variable(name_of(e));
    case IRNodeType::Let:
      return with({e.as<ir::Let>()->name}, {e.as<ir::Let>()->value}, e.as<ir::Let>()->body);
    case IRNodeType::Cast: return cast(e.as<ir::Cast>()->value, e.type());
    case IRNodeType::Reinterpret:
      return b_.createOrFold<arith::BitcastOp>(type, emit(e.as<ir::Reinterpret>()->value));
    case IRNodeType::Call: return call(*e.as<Call>());
    case IRNodeType::Add: return arithmetic<arith::AddFOp, arith::AddIOp, ir::Add>(e);
    case IRNodeType::Sub: return arithmetic<arith::SubFOp, arith::SubIOp, ir::Sub>(e);
    case IRNodeType::Mul: return arithmetic<arith::MulFOp, arith::MulIOp, ir::Mul>(e);
    case IRNodeType::Div: return divide(e.as<ir::Div>()->a, e.as<ir::Div>()->b);
    case IRNodeType::Min: return extremum(e.as<ir::Min>()->a, e.as<ir::Min>()->b, false);
    case IRNodeType::Max: {
      // A maximum that is not strict may ignore a NaN, and then takes one instruction.
      const auto [a, b] = operands_of<ir::Max>(e);
      return e.type().is_float() ? emit(Call::make(e.type(), "maxnum", {a, b}, Call::PureExtern))
                                 : extremum(a, b, true);
    }
    case IRNodeType::EQ: return relate(operands_of<ir::EQ>(e), IRNodeType::EQ);
    case IRNodeType::NE: return relate(operands_of<ir::NE>(e), IRNodeType::NE);
    case IRNodeType::LT: return relate(operands_of<ir::LT>(e), IRNodeType::LT);
    case IRNodeType::LE: return relate(operands_of<ir::LE>(e), IRNodeType::LE);
    case IRNodeType::GT: return relate(operands_of<ir::GT>(e), IRNodeType::LT, true);
    case IRNodeType::GE: return relate(operands_of<ir::GE>(e), IRNodeType::LE, true);
    case IRNodeType::And:
      return binary<arith::AndIOp>(*this, b_, e.as<ir::And>()->a, e.as<ir::And>()->b);
    case IRNodeType::Or:
      return binary<arith::OrIOp>(*this, b_, e.as<ir::Or>()->a, e.as<ir::Or>()->b);
    case IRNodeType::Not:
      return binary<arith::XOrIOp>(*this, b_, e.as<ir::Not>()->a, ir::const_true());
    case IRNodeType::Select: {
      const ir::Select& op = *e.as<ir::Select>();
      const std::array x = {emit(op.condition), emit(op.true_value), emit(op.false_value)};
      return b_.createOrFold<arith::SelectOp>(x[0], x[1], x[2]);
    }
    default: unknown(e);
  }
}

}  // namespace attnc::compiler::cuda
