#include "compiler/emit/library.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "compiler/base/params.h"
#include "compiler/cpu/kernels/kernels.h"

namespace attnc::compiler {
namespace {

using dsl::DType;

constexpr size_t slot(DType type) { return static_cast<size_t>(type); }
static_assert(slot(DType::f32) == abi::kF32 && slot(DType::boolean) == abi::kBool);

uint32_t bits_of(const std::vector<DType>& types) {
  uint32_t bits = 0;
  for (const DType type : types) bits |= 1U << slot(type);
  return bits;
}

abi::Blocking staged_blocking(const auto& s, bool tuned) {
  return {s.key_block, s.tile_rows, s.edge_rows, s.item_rows, s.prefetch, tuned};
}

class TargetPlanner {
 public:
  TargetPlanner(const dsl::Spec& spec, const CpuTarget& target, const Schedules& tuned,
                Library& library)
      : spec_(spec), target_(target), tuned_(tuned), library_(library) {}

  void plan(abi::TargetKernels& table) {
    table.target = target_.id;
    table.lanes = target_.lanes;
    const auto heads = library_.table.point<abi::HeadKernels>(table.heads, spec_.heads.size());
    for (size_t i = 0; i < heads.size(); ++i) plan_head(spec_.heads[i], heads[i]);
    for (const DType type : spec_.dtypes) plan_projection(type, table.projection.at(slot(type)));
    plan_shared(table);
    if (spec_.backward) plan_backward_steps(table.backward);
  }

 private:
  /// The schedule, and whether it is a tuned one.
  template <class Schedule>
  std::pair<Schedule, bool> schedule_of(const KernelId& kernel) const {
    const bool tuned = tuned_.contains(kernel);
    return {std::get<Schedule>(tuned ? tuned_.at(kernel) : default_schedule(kernel)), tuned};
  }

  void begin_unit(const std::string& name, cpu::RegisterTile tile = {}) {
    std::string full = fmt::format("{}_{}_{}", spec_.name, target_.name(), name);
    std::ranges::replace(full, '-', '_');
    library_.units.push_back({full, fmt::format("{}x{}", tile.rows, tile.vectors), target_, {}});
  }

  template <class Args, class Define, class... Parameters>
  void add(abi::Kernel<Args>& entry, const std::string& name, Define define,
           Parameters... parameters) {
    Unit& unit = library_.units.back();
    const std::string symbol = fmt::format("attnc_{}_{}", unit.name, name);
    unit.kernels.push_back({symbol, [=, target = unit.target](Halide::Module& module) {
                              cpu::Kernel<Args> k(target);
                              define(k, parameters...);
                              module.append(k.finish(symbol));
                            }});
    library_.table.link(entry, symbol);
  }

  /// A product gets a unit to itself, so that the tuner can vary one without compiling the other.
  template <class Args, class Define, class... Parameters>
  void add_product(abi::Kernel<Args>& entry, const std::string& name, cpu::RegisterTile tile,
                   Define define, Parameters... parameters) {
    begin_unit(name, tile);
    add(entry, "product", define, tile, parameters...);
  }

  void plan_head(dsl::HeadShape head, abi::HeadKernels& table) {
    plan_prefill(head, table.prefill);
    if (spec_.backward) plan_backward(head, table.backward);
    if (head.dim == dsl::HeadShape::kAny) return;
    for (const DType cache : spec_.cache_dtypes)
      plan_decode(head, cache, table.decode.at(slot(cache)));
  }

  void plan_prefill(dsl::HeadShape head, abi::Products& table) {
    const auto [s, tuned] = schedule_of<cpu::PrefillSchedule>({target_.id, Stage::prefill, head});
    const std::string name = "prefill_" + label_of(head);
    add_product(table.score, name + "_score", s.score, cpu::prefill_score, head.dim);
    add_product(table.weighted_sum, name + "_weigh", s.weighted_sum, cpu::prefill_weighted_sum,
                head.value_dim);
    table.blocking = staged_blocking(s, tuned);
  }

  void plan_backward(dsl::HeadShape head, abi::Backward& table) {
    const auto [s, tuned] = schedule_of<cpu::BackwardSchedule>({target_.id, Stage::backward, head});
    const std::string name = "backward_" + label_of(head);
    add_product(table.score, name + "_score", s.score, cpu::prefill_score, head.dim);
    add_product(table.d_logits, name + "_d_logits", s.score, cpu::d_logits, head.value_dim);
    add_product(table.d_query, name + "_d_query", s.sum, cpu::d_query, head.dim);
    add_product(table.d_key, name + "_d_key", s.sum, cpu::d_key, head.dim);
    add_product(table.d_value, name + "_d_value", s.sum, cpu::d_value, head.value_dim);
    table.blocking = staged_blocking(s, tuned);
  }

  void plan_decode(dsl::HeadShape head, DType cache, abi::Products& table) {
    const auto [s, tuned] =
        schedule_of<cpu::DecodeSchedule>({target_.id, Stage::decode, head, cache});
    const std::string name = fmt::format("decode_{}_{}", label_of(head), name_of(cache));
    add_product(table.score, name + "_score", {s.score_rows, 4}, cpu::decode_score, head.dim,
                cache);
    add_product(table.weighted_sum, name + "_weigh", s.weighted_sum, cpu::decode_weighted_sum,
                head.value_dim, cache);
    table.blocking = {.key_block = s.key_block,
                      .tile_rows = s.max_rows,
                      .edge_rows = s.max_rows,
                      .item_rows = s.max_rows,
                      .prefetch = s.prefetch,
                      .tuned = tuned};
  }

  void plan_projection(DType weights, abi::Projection& table) {
    const auto [schedule, tuned] =
        schedule_of<cpu::ProjectionSchedule>({target_.id, Stage::projection, {}, weights});
    add_product(table.project, fmt::format("projection_{}", name_of(weights)), schedule.tile,
                cpu::project, weights);
    table.blocking = {.tile_rows = schedule.tile.rows,
                      .tile_columns = schedule.tile.vectors * target_.lanes,
                      .row_block = schedule.row_block,
                      .column_block = schedule.column_block,
                      .depth_block = schedule.depth_block,
                      .tuned = tuned};
  }

  void plan_shared(abi::TargetKernels& table) {
    begin_unit("shared");
    add(table.adjust, "adjust", cpu::adjust, std::cref(spec_), false);
    if (!spec_.mask.empty()) add(table.classify, "classify", cpu::classify, std::cref(spec_));
    add(table.scan_mask, "scan_mask", cpu::scan_mask);
    add(table.softmax, "softmax", cpu::softmax);
    add(table.drop, "drop", cpu::drop);
    add(table.merge, "merge", cpu::merge);
    add(table.summarise, "summarise", cpu::summarise);
    add(table.rotate, "rotate", cpu::rotate);
    for (const DType type : {DType::f32, DType::f16, DType::bf16, DType::i8, DType::boolean}) {
      const auto named = [&](std::string_view verb) {
        return fmt::format("{}_{}", verb, name_of(type));
      };
      const bool stored = std::ranges::count(spec_.cache_dtypes, type) > 0;
      add(table.widen.at(slot(type)), named("widen"), cpu::widen, type);
      if (stored) add(table.pack.at(slot(type)), named("pack"), cpu::pack, type);
      if (stored || type == DType::f32) {
        add(table.narrow.at(slot(type)), named("narrow"), cpu::narrow, type);
      }
    }
  }

  void plan_backward_steps(abi::BackwardSteps& table) {
    begin_unit("backward");
    add(table.adjust, "adjust", cpu::adjust, std::cref(spec_), true);
    add(table.delta, "delta", cpu::delta);
    add(table.running_delta, "running_delta", cpu::running_delta);
    add(table.recompute_weights, "recompute_weights", cpu::recompute_weights);
    add(table.d_scores, "d_scores", cpu::d_scores);
    table.steps_with_derivatives = cpu::steps_with_derivatives(spec_, target_);
  }

  const dsl::Spec& spec_;
  const CpuTarget& target_;
  const Schedules& tuned_;
  Library& library_;
};

void describe_params(const dsl::Spec& spec, DataObject& data, attnc_library& table) {
  const std::vector<std::byte> defaults = default_params(spec.params);
  table.param_count = static_cast<int32_t>(spec.params.size());
  table.params_size = static_cast<int32_t>(defaults.size());
  std::ranges::copy(defaults, data.point<std::byte>(table.default_params, defaults.size()).begin());
  const auto params = data.point<abi::Param>(table.params, spec.params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    static_assert(static_cast<int>(dsl::Kind::real) == abi::Param::kReal);
    data.point(params[i].name, spec.params[i].name);
    params[i].kind = static_cast<abi::Param::Kind>(spec.params[i].kind);
    params[i].rank = spec.params[i].rank;
    params[i].offset = static_cast<int32_t>(param_offset(spec.params, i));
  }
}

}  // namespace

std::string label_of(dsl::HeadShape head) {
  return head.dim == dsl::HeadShape::kAny ? "any" : fmt::format("d{}v{}", head.dim, head.value_dim);
}

Library plan_library(const dsl::Spec& spec, const std::vector<CpuTarget>& targets,
                     const Schedules& tuned) {
  Library library;
  attnc_library& table = library.table.allocate<attnc_library>(1).front();
  library.root = &table;
  table.abi_version = abi::kVersion;
  table.has_score = spec.score.empty() ? 0 : 1;
  table.reads_scores =
      table.has_score || std::ranges::count(spec.mask, dsl::Op::score, &dsl::Node::op) > 0 ? 1 : 0;
  table.types = bits_of(spec.dtypes);
  table.cache_types = bits_of(spec.cache_dtypes);
  table.target_count = std::ssize(targets);
  library.table.point(table.name, spec.name);
  describe_params(spec, library.table, table);
  table.head_count = static_cast<int32_t>(spec.heads.size());
  std::ranges::transform(
      spec.heads, library.table.point<abi::HeadShape>(table.heads, spec.heads.size()).begin(),
      [](dsl::HeadShape head) { return abi::HeadShape{head.dim, head.value_dim}; });
  const auto kernels = library.table.point<abi::TargetKernels>(table.targets, targets.size());
  for (size_t i = 0; i < targets.size(); ++i)
    TargetPlanner(spec, targets[i], tuned, library).plan(kernels[i]);
  return library;
}

}  // namespace attnc::compiler
