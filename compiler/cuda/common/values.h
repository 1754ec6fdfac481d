// The scalar side of a CUDA kernel, as Halide expressions that either back end can compile.
#pragma once

#include <Halide.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "dsl/language/spec.h"
#include "dsl/scalar/lowering.h"
#include "runtime/abi/kernel_abi.h"

namespace attnc::compiler::cuda {

using Halide::Expr;
using Halide::Func;

/// ATTNC_FIELD(values, AttendArgs, q.data) is that field of abi::cuda::AttendArgs.
#define ATTNC_FIELD(values, Args, member)                                        \
  (values).field(Halide::type_of<decltype(::attnc::abi::cuda::Args{}.member)>(), \
                 offsetof(::attnc::abi::cuda::Args, member))

/// Likewise for an abi::cuda::View.
#define ATTNC_VIEW(values, Args, member) (values).view(offsetof(::attnc::abi::cuda::Args, member))

struct View {
  Expr at(const Expr& b, const Expr& h, const Expr& i) const;
  /// Returns the address of the `n`th row, counted across the batch and the heads.
  Expr at_flat(const Expr& n, const Expr& heads, const Expr& rows) const;
  Expr is_present() const;

  Expr data, batch, head, row;
};

/// The values that all threads of a block share: the block's index, the kernel's arguments, and
/// values computed from those.
class Values {
 public:
  explicit Values(size_t argument_bytes);

  /// Returns a new variable, which the back end must define. Do not name it "v", because Halide's
  /// own Vars are v0, v1 and so on.
  Expr variable(Halide::Type type = Halide::Int(32), const std::string& name = "value");
  /// Returns a new variable that is defined after the start of the kernel, as a loop's index is.
  Expr local(Halide::Type type = Halide::Int(32));
  /// Names a value, which is then computed once, at the start of the kernel. One that depends on a
  /// local is returned as it is.
  Expr bind(const Expr& value);

  /// Reads the 4-byte or 8-byte argument at `offset`.
  Expr field(Halide::Type type, size_t offset);
  View view(size_t offset);
  /// Appends the spec's params to the arguments.
  std::vector<dsl::ParamValue> read_params(const std::vector<dsl::Param>& params);

  const Expr& block_x() const { return block_x_; }
  const Expr& block_y() const { return block_y_; }
  const std::vector<Expr>& words() const { return words_; }
  const std::vector<std::pair<std::string, Expr>>& bindings() const { return bindings_; }
  const std::vector<Halide::Argument>& variables() const { return variables_; }

 private:
  size_t add_words(size_t bytes);

  std::vector<Halide::Argument> variables_;
  std::vector<std::pair<std::string, Expr>> bindings_;
  std::vector<Expr> words_, locals_;
  Expr block_x_, block_y_;
};

const std::string& name_of(const Expr& variable);

/// The name of the call that `load` makes.
inline constexpr const char* kLoad = "attnc_load";

/// Loads from global memory if `wanted`, and otherwise gives 0. The condition is part of the call,
/// so a pass that moves the load cannot make it unsafe.
Expr load(Halide::Type type, const Expr& address, const Expr& wanted = dsl::always());

inline Expr is_set(const Expr& address) { return address != Halide::cast<uint64_t>(0); }

/// Returns an entry of a table of int32, or `index` if the table's address is 0. In that case it
/// reads the word at `readable`, since a branch would keep equal loads from being merged.
Expr look_up(const Expr& table, const Expr& index, const Expr& readable);

/// Returns `address + index * stride`, computed in 64 bits.
Expr advance(const Expr& address, const Expr& index, const Expr& stride);

inline constexpr std::array kFloats = {dsl::DType::f32, dsl::DType::f16, dsl::DType::bf16};

/// Loads an element and widens it to f32. `type` is an abi::Type at run time, and one of `types`.
Expr load_widened(const Expr& type, std::span<const dsl::DType> types, const Expr& address,
                  const Expr& wanted = dsl::always());

/// Halide would fold a NaN that it could see, so this makes one from its bits.
Expr zero_or_nan(const Expr& is_zero);

/// Halide's comparisons assume finite numbers, so this reads the bits.
inline Expr is_not_finite(const Expr& value) {
  return (Halide::reinterpret<uint32_t>(value) & 0x7F800000) == 0x7F800000;
}

/// Returns the size in bytes of an element of an abi::Type.
Expr size_of(const Expr& type);

/// Divides operands that are not negative, without the code by which Halide rounds down.
Expr quotient(const Expr& a, const Expr& b);

/// Makes a Func of one or two indices from a C++ function of as many expressions.
template <class Definition>
Func func_of(Definition define) {
  const Halide::Var x;
  const Halide::Var y;
  Func f;
  if constexpr (std::is_invocable_v<Definition, Expr>) {
    f(x) = define(x);
  } else {
    f(x, y) = define(x, y);
  }
  return f;
}

}  // namespace attnc::compiler::cuda
