// Seeded random inputs of a shape, to check and time kernels on.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tools/formats/shape.h"
#include "tools/measure/loaded_library.h"
#include "tools/measure/param_values.h"

namespace attnc::tools {

/// A workload that is ready to run on one library. The library must outlive it.
struct Trial {
  /// The one that `kernel` names.
  abi::Arithmetic arithmetic() const;

  std::string kernel;
  std::function<void()> run;
};

class Workload {
 public:
  static std::unique_ptr<Workload> make(const Shape& shape, const ParamValues& params);
  virtual ~Workload() = default;

  /// Runs once and checks a sample of rows against the reference. Throws if they differ.
  virtual void check(const LoadedLibrary& library, int threads) = 0;
  virtual Trial prepare(const LoadedLibrary& library, int threads) = 0;

  /// Counts only visible pairs of a query and a key.
  virtual double useful_flop(const dsl::Spec& spec) const = 0;
  /// The bytes of keys, values or weights that one run must read.
  virtual double bytes() const = 0;

 protected:
  /// All trials share one workspace, because the placement of its pages changes speed by 1% or 2%.
  Workspace workspace_;
};

/// Calls `run` for `seconds`, and at least once. Returns the mean time of a call.
double time_calls(const std::function<void()>& run, double seconds);

double median(std::vector<double> values);

}  // namespace attnc::tools
