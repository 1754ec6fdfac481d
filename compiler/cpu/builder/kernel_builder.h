// Builds a CPU kernel: stages of a Halide pipeline, as a function of one ABI struct.
#pragma once

#include <Halide.h>

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "compiler/base/target.h"
#include "compiler/cpu/builder/prefetcher.h"
#include "compiler/lower/cutter.h"

namespace attnc::compiler::cpu {

/// A field of the argument struct, or of a struct that it points to.
struct Field {
  std::string base;
  size_t offset;
  std::string name;
};

/// ATTNC_ARG(ScoreArgs, keys.rows) is that field of abi::ScoreArgs.
#define ATTNC_ARG(Args, member) \
  ::attnc::compiler::cpu::Field { "args", offsetof(::attnc::abi::Args, member), #member }

class KernelBuilder {
 public:
  explicit KernelBuilder(const CpuTarget& target)
      : target_(target), cutter_(bare_target(target.halide)) {}

  const CpuTarget& target() const { return target_; }
  int lanes() const { return target_.lanes; }

  /// The value of a 4-byte field.
  Expr scalar(const Field& field, Halide::Type type = Halide::Int(32));
  /// Loads a pointer field, and returns the name that is the `base` of the fields behind it.
  std::string pointer(const Field& field);
  Memory tile(const Field& field, std::vector<Expr> strides, Halide::Type type = Halide::Float(32));
  /// A row table. See Location for `width`.
  Memory rows(const Field& field, Halide::Type type, const Expr& width = {});

  /// Prefetches the abi::Lookahead at `field` over a kernel that does `total_work` in all.
  void look_ahead(const Field& field, const Expr& total_work);
  /// In what was last computed, each iteration over `loop` is `work` of that total.
  void pace(const std::string& loop, int work);

  /// From here on, `f` is read from `source` instead of being computed.
  void given(const Func& f, const Func& source) { cutter_.given(f, source); }
  /// Stores a region of `f`, if `condition` holds at run time. `f` is then given.
  void compute(const Func& f, const Memory& destination, const Region& region,
               const Expr& condition = Halide::Internal::const_true());

  Halide::Internal::LoweredFunc finish(const std::string& symbol) const;

 private:
  CpuTarget target_;
  Cutter cutter_;
  Halide::Param<int> row_stride_{kRowStride};
  std::vector<Halide::Argument> arguments_{row_stride_};
  std::vector<std::pair<std::string, Expr>> fields_;
  std::optional<Prefetcher> prefetcher_;
  std::vector<Halide::Internal::Stmt> body_;
};

}  // namespace attnc::compiler::cpu
