// The space of schedules: their numbers by name, and which combinations make sense.
#pragma once

#include <array>
#include <compare>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "compiler/base/machine.h"
#include "compiler/schedule/cpu.h"
#include "compiler/schedule/cuda.h"

namespace attnc::compiler {

using Schedule = std::variant<cpu::PrefillSchedule, cpu::DecodeSchedule, cpu::ProjectionSchedule,
                              cpu::BackwardSchedule, cuda::TileSchedule, cuda::GroupSchedule>;

/// In the order of Schedule's alternatives for the CPU. CUDA has the first two.
enum class Stage : uint8_t { prefill, decode, projection, backward };
inline constexpr std::array<std::string_view, 4> kStageNames = {"prefill", "decode", "projection",
                                                                "backward"};

/// A kernel that has a schedule of its own.
struct KernelId {
  abi::Target target;
  Stage stage;
  dsl::HeadShape head;                ///< Not of a projection.
  dsl::DType type = dsl::DType::f32;  ///< Of decode's cache, or of a floating projection's weights.
  abi::Arithmetic arithmetic = abi::Arithmetic::f32;

  bool has_head() const { return stage != Stage::projection; }
  bool has_type() const {
    return stage == Stage::decode || (stage == Stage::projection && !is_integer(arithmetic));
  }

  /// Such as "avx2 decode d=64 bf16".
  std::string text() const;
  auto operator<=>(const KernelId&) const = default;
};

/// The kernel that a CPU target runs for `wanted`, whose own target is ignored. There is none if
/// the target or the stage lacks the arithmetic, or decode cannot read such a head in place.
std::optional<KernelId> kernel_on(abi::Target target, KernelId wanted);

/// Every kernel of a spec that one target runs, including those that another provides.
std::vector<KernelId> kernels_of(const dsl::Spec& spec, abi::Target target);

/// The kernels that do not take their default.
using Schedules = std::map<KernelId, Schedule>;

Schedule default_schedule(const KernelId& kernel);

/// One number of a schedule.
struct Knob {
  std::string_view name;
  int* value;
  int least, most;           ///< Any value between these is sound.
  std::vector<int> choices;  ///< The values that are searched.
  bool with_next = false;    ///< The two sides of a register tile only improve together.
};

/// Points into `schedule`.
std::vector<Knob> knobs_of(Schedule& schedule);

/// Throws std::invalid_argument if there is no such knob, or the value is out of its range.
void set_knob(Schedule& schedule, std::string_view name, int64_t value);

/// Sets each knob of a text like that of `text_of`. Throws as `set_knob` does.
Schedule with_knobs(Schedule schedule, const std::string& text);

/// Such as "score_rows=6,score_vectors=2". With `base`, only the knobs that differ from it.
std::string text_of(Schedule schedule, std::optional<Schedule> base = std::nullopt);

/// Why the knobs cannot be generated together, if they cannot.
std::optional<std::string> fault_of(const KernelId& kernel, const Schedule& schedule);

/// Whether it is sound, fills the registers without spilling, and keeps its blocks in the caches.
bool is_promising(const KernelId& kernel, const Schedule& schedule, const Machine& machine);

}  // namespace attnc::compiler
