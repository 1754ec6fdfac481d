// Which kernels a spec needs, and the table through which the runtime finds them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compiler/base/target.h"
#include "compiler/emit/data_object.h"
#include "compiler/emit/options.h"
#include "dsl/language/spec.h"

namespace Halide {
class Module;
}

namespace attnc::compiler {

/// Kernels that are compiled together, into one object file.
struct Unit {
  struct Kernel {
    std::string symbol;  ///< Without the unit's prefix.
    std::function<void(Halide::Module&)> add_to;
  };

  std::string prefix() const { return "attnc_" + name; }

  std::string name;
  std::string recipe;  ///< The target, and each kernel's function and arguments.
  CpuTarget target;
  std::vector<Kernel> kernels;
};

struct Library {
  std::vector<Unit> units;
  DataObject table;
  attnc_library* root;  ///< In `table`.
};

/// Such as "d64v64", for the names of kernels.
std::string label_of(dsl::HeadShape head);

/// Plans the CPU kernels, and compiles nothing. The result refers to `spec`.
Library plan_library(const dsl::Spec& spec, const GenerateOptions& options);

}  // namespace attnc::compiler
