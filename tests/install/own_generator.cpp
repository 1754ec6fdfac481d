#include <Halide.h>

int main() {  // NOLINT(bugprone-exception-escape): a crash fails the test just as well
  const Halide::ImageParam input(Halide::Float(32), 1);
  const Halide::Var x;
  Halide::Func doubled;
  doubled(x) = 2 * input(x);
  doubled.parallel(x).compile_to_static_library("doubled", {input}, "doubled");
}
