// Halide's scalar expressions as MLIR. So the steps of the algorithm, a spec's expressions and the
// addresses of Work reach tensor-core kernels just as they were written for the others.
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

  /// Bindings are put before this operation when they are first used. Until then, at the builder.
  void end_prologue_at(mlir::Operation* op) { prologue_end_ = op; }

  void define(const Expr& variable, mlir::Value value) { variables_[name_of(variable)] = value; }
  /// A Func that is not given is computed where it is called.
  void given(const Func& f, const Func& source) { givens_[f.name()] = source; }

  /// Within 2 ulp, and with no slow path, which is a call.
  void use_fast_division(bool fast) { fast_division_ = fast; }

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
  bool fast_division_ = false;
};

/// 2^x in one instruction, within 2 ulp. Only Scalars can compile it.
Expr fast_exp2(const Expr& x);

/// The larger, or the one that is not NaN, in one instruction. Likewise.
Expr fast_max(const Expr& a, const Expr& b);

}  // namespace attnc::compiler::cuda
