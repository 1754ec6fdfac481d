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

#include <map>
#include <span>
#include <stdexcept>

#include "compiler/cuda/mlir/ptx.h"
#include "compiler/cuda/tile/sm80/passes.h"
#include "compiler/cuda/tile/sm90/passes.h"

namespace attnc::tile {
namespace {

using compiler::cuda::Family;

/// The passes that lower a kernel for each family, in the order that they run.
const std::map<Family, std::span<const Step>>& lowerings() {
  static const std::map<Family, std::span<const Step>> all = {{Family::sm80, sm80::kSteps},
                                                              {Family::sm90, sm90::kSteps}};
  return all;
}

/// This runs on the whole module, because lowering declares shared memory beside the kernel.
struct StepPass : mlir::PassWrapper<StepPass, mlir::OperationPass<mlir::ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(StepPass)

  explicit StepPass(const Step& step) : step(step) {}

  llvm::StringRef getArgument() const override { return step.name; }

  void getDependentDialects(mlir::DialectRegistry& registry) const override {
    all_dialects().appendTo(registry);
  }

  void runOnOperation() override {
    for (const LLVM::LLVMFuncOp kernel : getOperation().getOps<LLVM::LLVMFuncOp>()) {
      if (mlir::failed(step.run(kernel))) signalPassFailure();
    }
  }

  Step step;
};

}  // namespace

void register_passes() {
  for (const auto& [family, steps] : lowerings()) {
    for (const Step& step : steps)
      mlir::registerPass([&step] { return std::make_unique<StepPass>(step); });
  }
}

Program compile(mlir::ModuleOp module, const compiler::cuda::InstructionSet& instructions,
                bool keep_stages) {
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
  const std::span<const Step> steps = lowerings().at(instructions.family);
  for (const Step& step : steps) {
    run(std::make_unique<StepPass>(step));
    if (&step == &steps.back()) run(mlir::createCSEPass());
    keep(step.name);
  }
  LLVM::LLVMFuncOp kernel = *module.getOps<LLVM::LLVMFuncOp>().begin();
  const auto take = [&](llvm::StringRef name) {
    return static_cast<int>(mlir::cast<mlir::IntegerAttr>(kernel->removeAttr(name)).getInt());
  };
  program.shared_bytes = take(kSharedBytes);
  program.threads = kLanes * take(kWarps);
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
  program.ptx = to_ptx(*lowered, name, program.threads, instructions);
  return program;
}

}  // namespace attnc::tile
