// Translates Halide's scalar expressions to MLIR. Tensor-core kernels thereby use the same score
// steps, spec expressions and addresses as the other kernels.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "compiler/cuda/common/values.h"
#include "compiler/cuda/tile/dialect.h"

namespace attnc::compiler::cuda {

class Scalars {
 public:
  Scalars(const Values& values, tile::Builder& b) : values_(values), b_(b) {}

  /// A value from Values::bind is emitted on its first use, and placed before `op`. Until this is
  /// called, it is placed at the builder's insertion point.
  void end_prologue_at(mlir::Operation* op) { prologue_end_ = op; }

  void define(const Expr& variable, mlir::Value value) { variables_[name_of(variable)] = value; }
  /// Makes calls of `f` evaluate `source`. Any other Func is inlined where it is called.
  void given(const Func& f, const Func& source) { givens_[f.name()] = source; }
  /// Makes `f` this value at every index.
  void given(const Func& f, const Expr& value) { given(f, Func(value)); }

  mlir::Type type_of(Halide::Type type);
  mlir::Value emit(const Expr& expression);

 private:
  mlir::Value variable(const std::string& name);
  mlir::Value with(const std::vector<std::string>& names, const std::vector<Expr>& values,
                   const Expr& body);
  mlir::Value cast(const Expr& value, Halide::Type to);
  mlir::Value call(const Halide::Internal::Call& op);
  mlir::Value bitwise(const Halide::Internal::Call& op);
  mlir::Value load(const Halide::Internal::Call& op);
  mlir::Value divide(const Expr& a, const Expr& b);
  mlir::Value extremum(const Expr& a, const Expr& b, bool greatest);
  mlir::Value compare(const Expr& a, const Expr& b, Halide::Internal::IRNodeType relation);
  template <class Real, class Integer, class Node>
  mlir::Value arithmetic(const Expr& expression);

  const Values& values_;
  tile::Builder& b_;
  mlir::Operation* prologue_end_ = nullptr;
  std::map<std::string, mlir::Value> variables_;
  std::map<std::string, Func> givens_;
};

/// Computes 2^x in one instruction, to within 2 ulp. Only Scalars can compile it.
Expr fast_exp2(const Expr& x);

/// Likewise for 1 / x, to within 1 ulp.
Expr fast_reciprocal(const Expr& x);

/// Likewise for tanh(x), to within 2^-11 of its value.
Expr rough_tanh(const Expr& x);

}  // namespace attnc::compiler::cuda
