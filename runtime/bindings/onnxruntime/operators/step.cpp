// The operators of an exporter's chain, from the projections to the softmax and back.
#include "runtime/bindings/onnxruntime/operators/step.h"

#include "runtime/bindings/onnxruntime/operators/fused.h"
#include "runtime/bindings/onnxruntime/values/attention.h"
#include "runtime/bindings/onnxruntime/values/product.h"

namespace attnc::ort {
namespace {

void pass_on(const Frame& frame) {
  const auto* const scores = frame.find<Scores>(0);
  frame.set(scores ? Item(*scores) : frame.tensor(0));
}

Step projection(const Node& node) {
  return [transposed = node.integer("transB", 0) != 0](const Frame& frame) {
    const Tensor& weight = frame.tensor(1);
    const Tensor product = project(frame.tensor(0), transposed ? weight.swapped(0, 1) : weight);
    frame.set(frame.find(2) ? with_bias(product, frame.tensor(2)) : product);
  };
}

Step product(const Node& node) {
  return [factor = node.real("alpha").value_or(1), first = node.integer("transA", 0) != 0,
          second = node.integer("transB", 0) != 0](const Frame& frame) {
    const auto operand = [&](size_t i, bool transposed) {
      return transposed ? frame.tensor(i).swapped(-2, -1) : frame.tensor(i);
    };
    const Tensor right = operand(1, second).scaled(factor);
    const auto* const weights = frame.find<Scores>(0);
    frame.set(weights ? Item(weighted_sum(*weights, right))
                      : Scores::product(operand(0, first), right));
  };
}

Step scale(const Node& node) {
  const bool divides = node.is({"Div"});
  return [divides, by = divides || node.input(1)->has_one_element() ? 1U : 0U](const Frame& frame) {
    const auto number = static_cast<float>(numbers_in(frame.tensor(by)).at(0));
    const float factor = divides ? 1 / number : number;
    const Shape shape = broadcast(frame.shape(0), frame.shape(1));
    const auto* const scores = frame.find<Scores>(1 - by);
    frame.set(scores ? Item(scores->expanded(shape).scaled(factor))
                     : frame.tensor(1 - by).expanded(shape).scaled(factor));
  };
}

// Here and below, a mask is absent only in the trial of a layer.
Step add(const Node& node) {
  return [sign = node.is({"Sub"}) ? -1.0f : 1.0f,
          bias = node.input(1)->is_constant ? 1U : 0U](const Frame& frame) {
    for (const size_t i : {0, 1}) {
      if (const auto* const scores = frame.find<Scores>(i)) {
        const Tensor* const mask = frame.find(1 - i);
        frame.set(mask ? scores->with({mask->scaled(sign)}) : *scores);
        return;
      }
    }
    frame.set(with_bias(frame.tensor(1 - bias), frame.tensor(bias)));
  };
}

void fill(const Frame& frame) {
  // The guard after a softmax turns a row without keys into zeros, as attnc does anyway.
  if (frame.find<Scores>(0)) {
    pass_on(frame);
    return;
  }
  const size_t kept = frame.find<Scores>(1) ? 1 : 2;
  const auto* const scores = frame.find<Scores>(kept);
  if (!scores) refuse("neither branch is scores");
  const auto value = static_cast<float>(numbers_in(frame.tensor(3 - kept)).at(0));
  frame.set(frame.find(0) ? scores->with({frame.tensor(0), value, kept == 2}) : *scores);
}

void squash(const Frame& frame) {
  const auto* const scores = frame.find<Scores>(0);
  if (!scores) refuse("the input is not scores");
  frame.set(scores->with_tanh());
}

bool is_plain_gemm(const Node& node) {
  const Value* const bias = node.input(2);
  return node.is({"Gemm"}) && node.integer("transA", 0) == 0 &&
         node.real("alpha").value_or(1) == 1 &&
         (!bias || (bias->is_constant_of_rank(1) && node.real("beta").value_or(1) == 1));
}

}  // namespace

bool is_projection(const Node& node) {
  return (node.is({"MatMul"}) || is_plain_gemm(node)) && node.input(1)->is_constant_of_rank(2);
}

bool is_product(const Node& node) {
  const bool is_fused = node.is({"com.microsoft.FusedMatMul"}) &&
                        node.integer("transBatchA", 0) == 0 && node.integer("transBatchB", 0) == 0;
  return (node.is({"MatMul"}) || is_fused) && !node.input(1)->is_constant_of_rank(2);
}

Step step_of(const Node& node) {
  if (const FusedOperator* const fused = find_fused(node)) return fused->step(node);
  if (Step step = move_step(node)) return step;
  if (node.is({"Identity", "Softmax", "IsNaN"}) || is_move(node)) return pass_on;
  if (is_auxiliary(node)) return arithmetic_step(node);
  if (is_projection(node)) return projection(node);
  if (is_product(node)) return product(node);
  if (node.is({"Mul", "Div"})) return scale(node);
  if (node.is({"Add", "Sub"})) return add(node);
  if (node.is({"Where"})) return fill;
  if (node.is({"Tanh"})) return squash;
  // attnc keeps scores and weights in f32, whatever type the graph gives them.
  if (node.is({"Cast"})) return pass_on;
  refuse("attnc cannot run {}", node.op);
}

}  // namespace attnc::ort
