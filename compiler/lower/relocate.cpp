#include "compiler/lower/relocate.h"

#include <stdexcept>

#include "compiler/lower/hoister.h"

namespace attnc::compiler {
namespace {

using namespace Halide;            // NOLINT(google-build-using-namespace)
using namespace Halide::Internal;  // NOLINT(google-build-using-namespace)

/// Gives the fields of halide_buffer_t their values, and inlines the lets that hide a row stride
/// from the index that uses it.
class InlineBufferLets : public IRMutator {
 public:
  explicit InlineBufferLets(const std::map<std::string, Expr>& fields) : fields_(fields) {}

  bool found_buffer() const { return found_buffer_; }

 private:
  using IRMutator::visit;

  template <class LetNode>
  auto visit_let(const LetNode* op) -> decltype(op->body) {
    if (const auto field = fields_.find(op->name); field != fields_.end()) {
      return mutate(substitute(op->name, field->second, op->body));
    }
    const Expr value = mutate(op->value);
    const auto* call = value.as<Call>();
    if (call && call->name == Call::buffer_get_host) {
      found_buffer_ = true;
      return mutate(op->body);
    }
    if (expr_uses_var(value, kRowStride)) return mutate(substitute(op->name, value, op->body));
    return LetNode::make(op->name, value, mutate(op->body));
  }

  Expr visit(const Let* op) override { return visit_let(op); }
  Stmt visit(const LetStmt* op) override { return visit_let(op); }

  const std::map<std::string, Expr>& fields_;
  bool found_buffer_ = false;
};

/// A scalar or a dense vector in one row of a row table.
struct RowAccess {
  RowAccess(const Expr& index, const Location& location) : lanes(index.type().lanes()) {
    Expr base = simplify(index + location.origin);
    if (const auto* ramp = base.as<Ramp>(); ramp && is_const_one(ramp->stride)) base = ramp->base;
    if (base.type().is_vector()) throw std::logic_error("a row table needs dense accesses");
    column = simplify(substitute(kRowStride, 0, base));
    row = simplify(substitute(kRowStride, 1, base) - column);
    if (lanes > 1 && location.width.defined()) {
      whole = simplify(column + lanes <= location.width);
      inside = index_in_row() < Broadcast::make(location.width, lanes);
    }
  }

  /// The bytes of an access of `type` to a row in blocks.
  Expr bytes_in(const Location::Blocks& blocks, Type type) const {
    const Expr first = (column / blocks.elements * blocks.size) + blocks.start +
                       (column % blocks.elements * type.bytes());
    return Ramp::make(simplify(first), 1, lanes * type.bytes());
  }

  Expr start_in(const Location& location) const {
    return reinterpret(Handle(), load(Int(64), location.pointer, row) + location.shift);
  }
  Expr index_in_row() const { return lanes == 1 ? column : Ramp::make(column, 1, lanes); }

  int lanes;
  Expr row, column;
  Expr whole = const_true();  // Whether all lanes are inside the row.
  Expr inside;                // Which lanes are inside the row, when not all are.
};

class Relocate : public Hoister {
 public:
  explicit Relocate(const std::map<std::string, Location>& locations) : locations_(locations) {}

  bool found_store() const { return found_store_; }

 private:
  using Hoister::visit;

  // Halide assumes that an access is aligned to a whole vector, unless it has a Parameter.
  static Parameter unaligned(Type type) { return {type.element_of(), true, 1}; }

  Expr visit(const Load* op) override {
    const auto found = locations_.find(op->name);
    if (found == locations_.end()) return IRMutator::visit(op);
    const Location& location = found->second;
    const auto load_from = [&](const std::string& name, const Expr& index, const Expr& predicate) {
      return Load::make(op->type, name, index, {}, unaligned(op->type), predicate, {});
    };
    const Expr predicate = mutate(op->predicate);
    if (!location.is_row_table) return load_from(location.pointer, mutate(op->index), predicate);

    const RowAccess access(mutate(op->index), location);
    const std::string row = hoist(access.start_in(location));
    if (location.blocks.size > 0) {
      const Expr bytes = access.bytes_in(location.blocks, op->type);
      const Type type = UInt(8, bytes.type().lanes());
      const Expr value =
          Load::make(type, row, bytes, {}, unaligned(type), const_true(type.lanes()), {});
      return Variable::make(op->type, hoist(reinterpret(op->type, value)));
    }
    Expr value = load_from(row, access.index_in_row(), predicate);
    if (!is_const_one(access.whole)) {
      const Expr part = Select::make(
          access.inside, load_from(row, access.index_in_row(), access.inside), make_zero(op->type));
      value = location.masks_cheaply ? part
                                     : Call::make(op->type, Call::if_then_else,
                                                  {access.whole, value, part}, Call::PureIntrinsic);
    }
    return Variable::make(op->type, hoist(value));
  }

  Stmt visit(const Store* op) override {
    const auto found = locations_.find(op->name);
    return found == locations_.end() ? IRMutator::visit(op) : moved(op, found->second);
  }

  Stmt moved(const Store* op, const Location& location) {
    found_store_ = true;
    const Expr value = mutate(op->value);
    const Expr index = mutate(op->index);
    const Parameter parameter = unaligned(value.type());
    if (!location.is_row_table) {
      return Store::make(location.pointer, value, simplify(index + location.origin), parameter,
                         op->predicate, {});
    }
    const RowAccess access(index, location);
    const std::string row = hoist(access.start_in(location));
    const Expr stored = Variable::make(value.type(), hoist(value));
    if (location.blocks.size > 0) {
      const Expr bytes = access.bytes_in(location.blocks, value.type());
      const Type type = UInt(8, bytes.type().lanes());
      return Store::make(row, reinterpret(type, stored), bytes, unaligned(type),
                         const_true(type.lanes()), {});
    }
    const auto store_if = [&](const Expr& predicate) {
      return Store::make(row, stored, access.index_in_row(), parameter, predicate, {});
    };
    if (is_const_one(access.whole)) return store_if(op->predicate);
    return IfThenElse::make(access.whole, store_if(op->predicate), store_if(access.inside));
  }

  const std::map<std::string, Location>& locations_;
  bool found_store_ = false;
};

}  // namespace

Expr load(Type type, const std::string& pointer, const Expr& index) {
  return Load::make(type, pointer, index, {}, {}, const_true(), {});
}

Expr load_pointer(const std::string& table, const Expr& index) {
  return reinterpret(Handle(), load(UInt(64), table, index));
}

Stmt relocate(const Stmt& stmt, const Layout& layout) {
  InlineBufferLets inliner(layout.fields);
  Relocate relocator(layout.locations);
  Stmt relocated = relocator.mutate(inliner.mutate(stmt));
  if (!inliner.found_buffer()) throw std::logic_error("a stage unpacks no halide_buffer_t");
  if (!relocator.found_store()) throw std::logic_error("a stage stores to no declared buffer");
  return relocated;
}

}  // namespace attnc::compiler
