#include "compiler/cuda/mlir/ptx.h"

#include <llvm-c/Core.h>
#include <llvm-c/Error.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/InstrTypes.h>
#include <llvm/IR/Module.h>

#include <memory>
#include <stdexcept>

namespace attnc::tile {
namespace {

constexpr const char* kTriple = "nvptx64-nvidia-cuda";

template <class T>
auto owned(T* pointer, void (*dispose)(T*)) {
  return std::unique_ptr<T, void (*)(T*)>(pointer, dispose);
}

[[noreturn]] void fail(const char* message) {
  throw std::runtime_error(std::string("LLVM could not compile a kernel: ") + message);
}

}  // namespace

// This uses LLVM's C interface, whose headers compile in a tenth of the time.
std::string to_ptx(llvm::Module& module, const std::string& kernel, int threads,
                   const compiler::cuda::InstructionSet& instructions) {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  LLVMTargetRef target = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(kTriple, &target, &message) != 0) fail(message);
  const auto machine = owned(
      LLVMCreateTargetMachine(target, kTriple, std::string(instructions.name).c_str(),
                              std::string(instructions.ptx).c_str(), LLVMCodeGenLevelAggressive,
                              LLVMRelocDefault, LLVMCodeModelDefault),
      LLVMDisposeTargetMachine);

  LLVMModuleRef handle = llvm::wrap(&module);
  LLVMSetTarget(handle, kTriple);
  LLVMSetModuleDataLayout(
      handle, owned(LLVMCreateTargetDataLayout(machine.get()), LLVMDisposeTargetData).get());
  llvm::Function& function = *module.getFunction(kernel);
  function.setCallingConv(llvm::CallingConv::PTX_Kernel);
  function.addFnAttr("nvvm.reqntid", std::to_string(threads));
  // Without this, ptxas spills registers to fit more blocks at once.
  function.addFnAttr("nvvm.minctasm", "1");
  // TMA needs a tensor map's own address, and not that of a copy.
  for (llvm::Argument& argument : function.args()) {
    if (argument.hasByValAttr())
      argument.addAttr(llvm::Attribute::get(module.getContext(), "nvvm.grid_constant"));
  }
  // A whole warp must run these together, so they may not be copied into the arms of a branch.
  for (llvm::Instruction& each : llvm::instructions(function)) {
    auto* const call = llvm::dyn_cast<llvm::CallBase>(&each);
    if (call && call->isInlineAsm()) call->setConvergent();
  }

  const auto options = owned(LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
  LLVMPassBuilderOptionsSetLoopUnrolling(options.get(), 0);
  if (LLVMErrorRef error =
          LLVMRunPasses(handle, "verify,default<O2>", machine.get(), options.get()))
    fail(LLVMGetErrorMessage(error));
  LLVMMemoryBufferRef buffer = nullptr;
  if (LLVMTargetMachineEmitToMemoryBuffer(machine.get(), handle, LLVMAssemblyFile, &message,
                                          &buffer) != 0)
    fail(message);
  const auto text = owned(buffer, LLVMDisposeMemoryBuffer);
  return {LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer)};
}

}  // namespace attnc::tile
