// Builds a CPU kernel: stages of a Halide pipeline, as a function of one ABI struct.
#pragma once

#include <Halide.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "compiler/base/target.h"
#include "compiler/cpu/builder/prefetcher.h"
#include "compiler/lower/cutter.h"

namespace attnc::compiler::cpu {

/// A place in the argument struct, or in a struct that it points to.
struct Field {
  std::string base;
  size_t offset;
};

/// A member of the argument struct that is either kind of row table.
struct RowTable {
  // NOLINTBEGIN(google-explicit-constructor)
  RowTable(const abi::Rows& member) : table(member) {}
  RowTable(const abi::ShiftedRows& member) : table(member.table), shift(&member.shift) {}
  // NOLINTEND(google-explicit-constructor)

  const abi::Rows& table;
  const int64_t* shift = nullptr;
};

/// Arguments are named by the members of `Kernel::args`, whose C++ types decide how they are read.
class KernelBuilder {
 public:
  KernelBuilder(const KernelBuilder&) = delete;
  KernelBuilder& operator=(const KernelBuilder&) = delete;

  const CpuTarget& target() const { return target_; }
  int lanes() const { return target_.lanes; }

  template <class T>
  Expr scalar(const T& member) {
    static_assert(std::is_arithmetic_v<T>);
    return scalar(field_of(member), Halide::type_of<T>());
  }
  template <class T>
  Memory tile(T* const& member, std::vector<Expr> strides = {}) {
    static_assert(std::is_arithmetic_v<T>);
    return tile(field_of(member), std::move(strides), Halide::type_of<std::remove_const_t<T>>());
  }
  /// A tile whose element type is a parameter of the kernel.
  Memory tile(const void* const& member, std::vector<Expr> strides, Halide::Type type) {
    return tile(field_of(member), std::move(strides), type);
  }
  /// A row table. See Location for `width`.
  Memory rows(RowTable member, Halide::Type type, const Expr& width = {});

  /// A row table whose rows are in blocks. `strides` are those of any indices before the row.
  Memory rows(RowTable member, Halide::Type type, Location::Blocks blocks,
              std::vector<Expr> strides = {});

  /// Loads a pointer, and returns the name that is the `base` of the fields behind it. Only a
  /// spec's params need those, since no C++ struct describes them.
  std::string pointer(const void* const& member) { return pointer(field_of(member)); }
  Expr scalar(const Field& field, Halide::Type type);
  Memory tile(const Field& field, std::vector<Expr> strides, Halide::Type type);

  /// Prefetches `ahead` over a kernel that does `total_work` in all.
  void look_ahead(const abi::Lookahead& ahead, const Expr& total_work,
                  int streams = abi::Lookahead::kMaxStreams);
  /// In what was last computed, each iteration over `loop` is `work` of that total.
  void pace(const std::string& loop, int work);

  /// Applies cpu::shortcut_gathers to all that has been computed.
  void shortcut_gathers();

  /// From here on, `f` is read from `source` instead of being computed.
  void given(const Func& f, const Func& source) { cutter_.given(f, source); }
  /// Stores a region of `f`, if `condition` holds at run time. `f` is then given.
  void compute(const Func& f, const Memory& destination, const Region& region,
               const Expr& condition = Halide::Internal::const_true());

  Halide::Internal::LoweredFunc finish(const std::string& symbol) const;

 protected:
  KernelBuilder(const CpuTarget& target, std::span<const std::byte> args)
      : args_(args), target_(target), cutter_(bare_target(target.triple)) {}
  ~KernelBuilder() = default;

 private:
  template <class T>
  Field field_of(const T& member) const {
    return field_at(reinterpret_cast<uintptr_t>(&member));
  }
  Field field_at(uintptr_t address) const;
  std::string pointer(const Field& field);
  Location location_of(RowTable member);

  std::span<const std::byte> args_;
  CpuTarget target_;
  Cutter cutter_;
  Halide::Param<int> row_stride_{kRowStride};
  std::vector<Halide::Argument> arguments_{row_stride_};
  std::vector<std::pair<std::string, Expr>> fields_;
  std::optional<Prefetcher> prefetcher_;
  std::vector<Halide::Internal::Stmt> body_;
};

/// Builds an abi::Kernel<Args>.
template <class Args>
class Kernel : public KernelBuilder {
 public:
  explicit Kernel(const CpuTarget& target)
      : KernelBuilder(target, std::as_bytes(std::span(&args, 1))) {}

  const Args args{};
};

}  // namespace attnc::compiler::cpu
