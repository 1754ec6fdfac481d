// Writes libattnc_split.a, on which a CPU with only AVX2 tests the kernels of bf16 and i8.
#include <exception>
#include <iostream>

#include "compiler/emit/generate.h"

namespace compiler = attnc::compiler;
namespace dsl = attnc::dsl;
using attnc::abi::Target;

int main(int /*argc*/, char** argv) try {
  const dsl::Spec spec = dsl::parse_spec({"split", R"(
      name = "attnc_split"
      head_dim = [64, 80, "any"]
      dtype = ["f32", "f16", "bf16"]
      cache_dtype = ["i8", "q8_0", "q4_0"]
      arithmetic = ["bf16", "i16", "i8"]
      backward = true)"});
  compiler::generate(
      spec, {.targets = {compiler::target_of(Target::avx512_bf16)}, .compile_as = Target::avx2},
      argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
