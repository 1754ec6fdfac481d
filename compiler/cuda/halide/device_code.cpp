#include "compiler/cuda/halide/device_code.h"

#include <vector>

#include "compiler/lower/hoister.h"
#include "compiler/lower/relocate.h"

namespace attnc::compiler::cuda {
namespace {

using namespace Halide;            // NOLINT(google-build-using-namespace)
using namespace Halide::Internal;  // NOLINT(google-build-using-namespace)

constexpr const char* kShared = "shared";

Expr index_named(const std::string& suffix) { return Variable::make(Int(32), "grid" + suffix); }

/// The back end reads the index from a special register and ignores the loop's extent.
Stmt over_grid(const Expr& index, ForType type, const Stmt& body) {
  return For::make(name_of(index), 0, 1, type, Partition::Never, DeviceAPI::CUDA, body);
}

class ToDevice : public Hoister {
 public:
  explicit ToDevice(const std::map<std::string, int>& offsets) : offsets_(offsets) {}

 private:
  using Hoister::visit;

  Stmt visit(const For* op) override {
    if (!op->name.ends_with(std::string(".") + kThread)) return IRMutator::visit(op);
    const Expr thread = thread_index();
    return IfThenElse::make(thread >= op->min && thread < op->min + op->extent,
                            LetStmt::make(op->name, thread, mutate(op->body)));
  }

  Expr visit(const Call* op) override {
    if (op->name != kLoad) return IRMutator::visit(op);
    Expr loaded = compiler::load(op->type, hoist(reinterpret(Handle(), mutate(op->args[0]))), 0);
    if (is_const_one(op->args[1])) return loaded;
    return Call::make(op->type, Call::if_then_else,
                      {mutate(op->args[1]), loaded, make_zero(op->type)}, Call::PureIntrinsic);
  }

  Expr shared_index(const std::string& buffer, const Expr& index, Type type) {
    return mutate(index) + (offsets_.at(buffer) / type.bytes());
  }

  Expr visit(const Load* op) override {
    if (!offsets_.contains(op->name)) return IRMutator::visit(op);
    return compiler::load(op->type, kShared, shared_index(op->name, op->index, op->type));
  }

  Stmt visit(const Store* op) override {
    if (!offsets_.contains(op->name)) return IRMutator::visit(op);
    return Store::make(kShared, mutate(op->value),
                       shared_index(op->name, op->index, op->value.type()), {}, op->predicate, {});
  }

  const std::map<std::string, int>& offsets_;
};

}  // namespace

Expr thread_index() { return index_named(gpu_thread_name(0)); }

Stmt as_device_code(const Stmt& body, const Values& values,
                    const std::map<std::string, int>& shared_offsets) {
  Stmt code = ToDevice(shared_offsets).mutate(body);
  code = Allocate::make(kShared, UInt(8), MemoryType::GPUShared, {}, const_true(), code);
  code = over_grid(thread_index(), ForType::GPUThread, code);
  for (const int axis : {0, 1}) {
    const Expr block = index_named(gpu_block_name(axis));
    code = LetStmt::make(name_of(axis == 0 ? values.block_x() : values.block_y()), block, code);
    code = over_grid(block, ForType::GPUBlock, code);
  }
  return code;
}

std::string to_ptx(const Stmt& code, const Symbol& symbol, const Values& values) {
  std::vector<DeviceArgument> arguments;
  for (const Expr& word : values.words()) {
    arguments.emplace_back(name_of(word), false, MemoryType::Auto, word.type(), 0);
  }
  const auto back_end =
      new_CodeGen_PTX_Dev(Target("x86-64-linux-cuda-" + std::string(symbol.instructions.halide)));
  back_end->init_module();
  back_end->add_kernel(code, symbol.name, arguments);
  return back_end->compile_to_src().data();
}

}  // namespace attnc::compiler::cuda
