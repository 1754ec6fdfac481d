// Runs the tile dialect's passes on a file, as mlir-opt does MLIR's own.
#include <mlir/Tools/mlir-opt/MlirOptMain.h>

#include "compiler/cuda/mlir/compile.h"

int main(int argc, char** argv) {
  attnc::tile::register_passes();
  mlir::DialectRegistry dialects = attnc::tile::all_dialects();
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "attnc's tile passes", dialects));
}
