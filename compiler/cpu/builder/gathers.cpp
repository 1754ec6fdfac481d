#include "compiler/cpu/builder/gathers.h"

#include <numeric>
#include <vector>

#include "compiler/lower/hoister.h"

namespace attnc::compiler::cpu {
namespace {

using namespace Halide;            // NOLINT(google-build-using-namespace)
using namespace Halide::Internal;  // NOLINT(google-build-using-namespace)

class ShortcutGathers : public Hoister {
  using Hoister::visit;

  Expr visit(const Load* op) override {
    const int lanes = op->type.lanes();
    if (lanes == 1 || op->index.as<Ramp>() || !is_const_one(op->predicate))
      return IRMutator::visit(op);
    const auto named = [&](const Expr& value) {
      return Variable::make(value.type(), hoist(value));
    };
    const auto load = [&](const Expr& index) {
      const int count = index.type().lanes();
      return Load::make(op->type.with_lanes(count), op->name, index, {}, op->param,
                        const_true(count), {});
    };
    const Expr index = named(mutate(op->index));
    const Expr first = named(Shuffle::make_extract_element(index, 0));
    const Expr distances = named(index - Broadcast::make(first, lanes));

    std::vector<int> reversed(lanes);
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    const std::vector<std::pair<Expr, Expr>> shortcuts = {
        {make_zero(index.type()), Broadcast::make(load(first), lanes)},
        {Ramp::make(0, -1, lanes),
         Shuffle::make({load(Ramp::make(first - (lanes - 1), 1, lanes))}, reversed)},
        {Ramp::make(0, 1, lanes), load(Ramp::make(first, 1, lanes))}};
    Expr value = load(index);
    for (const auto& [pattern, shortcut] : shortcuts) {
      const Expr applies = VectorReduce::make(VectorReduce::And, distances == pattern, 1);
      value =
          Call::make(op->type, Call::if_then_else, {applies, shortcut, value}, Call::PureIntrinsic);
    }
    return named(value);
  }
};

}  // namespace

Stmt shortcut_gathers(const Stmt& stmt) { return ShortcutGathers().mutate(stmt); }

}  // namespace attnc::compiler::cpu
