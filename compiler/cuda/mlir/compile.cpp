#include "compiler/cuda/mlir/compile.h"

#include <llvm/IR/Module.h>
#include <mlir/Conversion/ArithToLLVM/ArithToLLVM.h>
#include <mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h>
#include <mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h>
#include <mlir/IR/Verifier.h>
#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassManager.h>
#include <mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Export.h>
#include <mlir/Transforms/Passes.h>

#include <stdexcept>

#include "compiler/cuda/mlir/ptx.h"
#include "compiler/cuda/tile/passes.h"

namespace attnc::tile {
namespace {

/// On the module, since lowering declares shared memory beside the kernel.
template <size_t Index>
struct StepPass : mlir::PassWrapper<StepPass<Index>, mlir::OperationPass<mlir::ModuleOp>> {
  llvm::StringRef getArgument() const override { return kSteps[Index].name; }

  void getDependentDialects(mlir::DialectRegistry& registry) const override {
    all_dialects().appendTo(registry);
  }

  void runOnOperation() override {
    mlir::ModuleOp module = this->getOperation();
    for (const LLVM::LLVMFuncOp kernel : module.getOps<LLVM::LLVMFuncOp>()) {
      if (mlir::failed(kSteps[Index].run(kernel))) this->signalPassFailure();
    }
  }
};

template <size_t Index>
std::unique_ptr<mlir::Pass> create() {
  return std::make_unique<StepPass<Index>>();
}

constexpr std::array<std::unique_ptr<mlir::Pass> (*)(), kSteps.size()> kPasses = {
    create<0>, create<1>, create<2>, create<3>};

}  // namespace

void register_passes() {
  for (const auto& pass : kPasses) mlir::registerPass(pass);
}

Program compile(mlir::ModuleOp module, bool keep_stages) {
  mlir::MLIRContext& context = *module.getContext();
  std::string errors;
  const mlir::ScopedDiagnosticHandler handler(
      &context, [&](mlir::Diagnostic& diagnostic) { errors += " " + diagnostic.str(); });
  const auto require = [&](bool succeeded) {
    if (!succeeded) throw std::runtime_error("MLIR could not compile a kernel:" + errors);
  };
  const auto run = [&](std::unique_ptr<mlir::Pass> pass) {
    mlir::PassManager manager(&context);
    manager.addPass(std::move(pass));
    require(mlir::succeeded(manager.run(module)));
  };
  Program program;
  const auto keep = [&](llvm::StringRef name) {
    if (!keep_stages) return;
    const std::string extension =
        "." + std::to_string(program.stages.size()) + "-" + name.str() + ".mlir";
    llvm::raw_string_ostream text(program.stages[extension]);
    module.print(text);
  };

  require(mlir::succeeded(mlir::verify(module)));
  run(mlir::createCSEPass());
  keep("tile");
  for (size_t i = 0; i < kSteps.size(); ++i) {
    run(kPasses.at(i)());
    if (i + 1 == kSteps.size()) run(mlir::createCSEPass());
    keep(kSteps.at(i).name);
  }
  LLVM::LLVMFuncOp kernel = *module.getOps<LLVM::LLVMFuncOp>().begin();
  const auto take = [&](llvm::StringRef name) {
    return static_cast<int>(mlir::cast<mlir::IntegerAttr>(kernel->removeAttr(name)).getInt());
  };
  program.shared_bytes = take(kSharedBytes);
  const int threads = 32 * take(kWarps);
  const std::string name = kernel.getName().str();

  run(mlir::createSCFToControlFlowPass());
  run(mlir::createArithToLLVMConversionPass());
  run(mlir::createConvertControlFlowToLLVMPass());
  mlir::registerBuiltinDialectTranslation(context);
  mlir::registerLLVMDialectTranslation(context);
  llvm::LLVMContext llvm_context;
  const std::unique_ptr<llvm::Module> lowered =
      mlir::translateModuleToLLVMIR(module, llvm_context, name);
  require(lowered != nullptr);
  program.ptx = to_ptx(*lowered, name, threads);
  return program;
}

}  // namespace attnc::tile
