// The type rules of the score and mask language.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "dsl/language/expression.h"

namespace attnc::dsl {

/// A node, and where its text begins.
struct Term {
  int node;
  size_t offset;
};

/// Appends nodes to an Expression, with conversions made explicit. Throws ExpressionError.
class TreeBuilder {
 public:
  Term leaf(Node node, size_t offset);
  Term element(int index, const Param& param, std::vector<Term> subscripts, size_t offset);
  Term apply(Op op, std::vector<Term> operands, size_t offset);
  Term cast(Term term, Kind kind);
  Term complement(Term term);
  Expression finish(Term root, std::optional<Kind> result) &&;

 private:
  Kind kind_of(Term term) const { return nodes_[term.node].kind; }
  Term append(Node node, const std::vector<Term>& operands, size_t offset);
  Term convert(Term term, Kind kind);
  Kind promote(std::vector<Term>& terms, size_t first, Kind at_least);
  void require_condition(Term term) const;
  void require_comparable(Op op, const std::vector<Term>& operands) const;
  void require_divisor(Op op, const std::vector<Term>& operands) const;
  Term bitwise(Op op, std::vector<Term> operands, size_t offset);
  std::optional<Term> power_by_products(Term base, Term exponent, size_t offset);
  bool is_whole(const Node& node) const;
  std::optional<double> constant_value(const Node& node) const;

  /// What is known of a node. Definitions share nodes, so asking again could take very long.
  struct Facts {
    bool is_whole;
    std::optional<double> constant;
  };

  Expression nodes_;
  std::vector<Facts> facts_;
};

}  // namespace attnc::dsl
