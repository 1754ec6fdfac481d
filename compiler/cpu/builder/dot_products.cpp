#include "compiler/cpu/builder/dot_products.h"

#include <stdexcept>

#include "dsl/scalar/lanes.h"

namespace attnc::compiler::cpu {
namespace {

class LowerDotProducts : public Halide::Internal::IRMutator {
 public:
  explicit LowerDotProducts(const CpuTarget& target) : target_(target) {}

 private:
  using IRMutator::visit;

  Halide::Expr visit(const Halide::Internal::Call* op) override {
    namespace ir = Halide::Internal;
    if (op->name != dsl::kPackedDot) return IRMutator::visit(op);
    const auto code = ir::as_const_int(op->args[2]);
    if (!code) throw std::logic_error("a packed dot product's arithmetic is not a constant");
    const auto arithmetic = static_cast<abi::Arithmetic>(*code);
    const int lanes = op->type.lanes() * per_word(arithmetic);
    const auto elements = [&](int operand, Halide::Type type) {
      return ir::Reinterpret::make(type.with_lanes(lanes), mutate(op->args[operand]));
    };
    const auto wide = [&](const Halide::Expr& narrow) {
      return Halide::cast(op->type.with_lanes(lanes), narrow);
    };
    Halide::Expr products;
    if (arithmetic == abi::Arithmetic::bf16) {
      products = wide(elements(0, Halide::BFloat(16))) * wide(elements(1, Halide::BFloat(16)));
    } else if (arithmetic == abi::Arithmetic::i16) {
      products = widening_mul(elements(0, Halide::Int(16)), elements(1, Halide::Int(16)));
    } else {
      const bool biased = target_.forms[arithmetic] == abi::Form::biased;
      products = wide(widening_mul(elements(0, biased ? Halide::UInt(8) : Halide::Int(8)),
                                   elements(1, Halide::Int(8))));
    }
    return ir::VectorReduce::make(ir::VectorReduce::Add, products, op->type.lanes());
  }

  const CpuTarget& target_;
};

}  // namespace

Halide::Internal::Stmt lower_dot_products(const Halide::Internal::Stmt& stmt,
                                          const CpuTarget& target) {
  return LowerDotProducts(target).mutate(stmt);
}

}  // namespace attnc::compiler::cpu
