// The operators with which an exporter finds a shape or a scale from the shape of a tensor.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "runtime/bindings/onnxruntime/operators/step.h"

namespace attnc::ort {
namespace {

using Operands = std::array<Number, 3>;
using Formula = Number (*)(const Operands&);

const std::map<std::string_view, Formula>& formulas() {
  static const std::map<std::string_view, Formula> table = {
      {"Add", [](const Operands& x) { return x[0] + x[1]; }},
      {"Sub", [](const Operands& x) { return x[0] - x[1]; }},
      {"Mul", [](const Operands& x) { return x[0] * x[1]; }},
      {"Div", [](const Operands& x) { return x[0] / x[1]; }},
      {"Pow", [](const Operands& x) { return std::pow(x[0], x[1]); }},
      {"Sqrt", [](const Operands& x) { return std::sqrt(x[0]); }},
      {"Reciprocal", [](const Operands& x) { return 1 / x[0]; }},
      {"Equal", [](const Operands& x) { return static_cast<Number>(x[0] == x[1]); }},
      {"Where", [](const Operands& x) { return x[0] != 0 ? x[1] : x[2]; }},
      {"Cast", [](const Operands& x) { return x[0]; }}};
  return table;
}

Step elementwise(Formula formula, Type type) {
  return [formula, type](const Frame& frame) {
    Shape shape;
    for (size_t i = 0; i < frame.input_count(); ++i) shape = broadcast(shape, frame.shape(i));
    std::vector<Operands> operands(size_of(shape));
    for (size_t i = 0; i < frame.input_count(); ++i) {
      const List<Number> numbers = numbers_in(frame.tensor(i).expanded(shape));
      for (size_t n = 0; n < numbers.size(); ++n) operands[n].at(i) = numbers[n];
    }
    List<Number> results;
    for (const Operands& each : operands) {
      const Number result = formula(each);
      require(is_real(type) || std::isfinite(result), "an integer would be {}", result);
      results.push_back(type == kBool ? static_cast<Number>(result != 0) : result);
    }
    frame.set(tensor_of(results, type, shape));
  };
}

Step shape_of(const Node& node) {
  return
      [start = node.integer("start", 0), end = node.integer("end", INT64_MAX)](const Frame& frame) {
        const Shape shape = frame.shape(0);
        const auto place = [rank = std::ssize(shape)](int64_t axis) {
          return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
        };
        const List<Number> extents(shape.begin() + std::min(place(start), place(end)),
                                   shape.begin() + place(end));
        frame.set(tensor_of(extents, kI64, {std::ssize(extents)}));
      };
}

void concatenate(const Frame& frame) {
  List<Number> all;
  for (size_t i = 0; i < frame.input_count(); ++i)
    std::ranges::copy(numbers_in(frame.tensor(i)), std::back_inserter(all));
  frame.set(tensor_of(all, frame.tensor(0).type, {std::ssize(all)}));
}

}  // namespace

bool is_auxiliary(const Node& node) {
  if (node.is({"Shape"}) || is_move(node)) return true;
  const auto is_small = [](const Value* value) {
    return value && is_known(value->type) && value->has_rank_up_to(1);
  };
  return (node.is({"Gather", "Concat"}) || formulas().contains(node.op)) &&
         std::ranges::all_of(node.inputs, is_small) && is_known(node.output()->type);
}

Step arithmetic_step(const Node& node) {
  if (node.is({"Shape"})) return shape_of(node);
  if (node.is({"Concat"})) return concatenate;
  const auto formula = formulas().find(node.op);
  return formula == formulas().end() ? Step() : elementwise(formula->second, node.output()->type);
}

}  // namespace attnc::ort
