#include "compiler/emit/library.h"

#include <fmt/format.h>

#include <algorithm>
#include <type_traits>
#include <utility>

#include "compiler/base/params.h"
#include "compiler/base/process.h"
#include "compiler/cpu/kernels/kernels.h"
#include "compiler/emit/object_cache.h"
#include "dsl/language/derivative.h"

namespace attnc::compiler {
namespace {

using abi::Arithmetic;
using dsl::DType;

constexpr size_t slot(DType type) { return kernel_type(type); }

uint32_t bits_of(const std::vector<DType>& types) {
  uint32_t bits = 0;
  for (const DType type : types) bits |= 1U << slot(type);
  return bits;
}

abi::Blocking staged_blocking(const auto& s, bool tuned) {
  return {.key_block = s.key_block,
          .tile_rows = s.tile_rows,
          .edge_rows = s.edge_rows,
          .item_rows = s.item_rows,
          .prefetch = s.prefetch,
          .streams = abi::Lookahead::kMaxStreams,
          .tuned = tuned};
}

/// Such as "decode_d64v64_bf16" or "prefill_any_in_i8".
std::string label_of(const KernelId& id) {
  std::string label(kStageNames.at(static_cast<size_t>(id.stage)));
  if (id.has_head()) label += "_" + compiler::label_of(id.head);
  if (id.has_type()) label += fmt::format("_{}", name_of(id.type));
  if (id.arithmetic != Arithmetic::f32) label += fmt::format("_in_{}", name_of(id.arithmetic));
  return label;
}

// These spell out a kernel's arguments for its unit's recipe.
std::string argument_text(const dsl::Spec& spec) { return recipe_of(spec); }
std::string argument_text(cpu::RegisterTile tile) {
  const auto [rows, vectors] = tile;
  return fmt::format("{}x{}", rows, vectors);
}
template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
std::string argument_text(T value) {
  return std::to_string(static_cast<int64_t>(value));
}

class TargetPlanner {
 public:
  TargetPlanner(const dsl::Spec& spec, const CpuTarget& target, const GenerateOptions& options,
                Library& library)
      : spec_(spec), target_(target), options_(options), library_(library) {}

  void plan(abi::TargetKernels& table) {
    table.target = options_.compile_as.value_or(target_.id);
    table.lanes = target_.lanes;
    const auto heads = library_.table.point<abi::HeadKernels>(table.heads, spec_.heads.size());
    for (const KernelId& id : kernels_of(spec_, target_.id)) {
      const auto of_head = [&]() -> abi::HeadKernels& {
        return heads[std::ranges::find(spec_.heads, id.head) - spec_.heads.begin()];
      };
      switch (id.stage) {
        case Stage::prefill: plan_prefill(id, of_head().prefill[id.arithmetic]); break;
        case Stage::decode:
          plan_decode(id, (is_integer(id.arithmetic) ? table.integer_decode[id.arithmetic]
                                                     : of_head().decode)
                              .at(slot(id.type)));
          break;
        case Stage::backward: plan_backward(id, of_head().backward[id.arithmetic]); break;
        case Stage::projection:
          plan_projection(id, id.arithmetic == Arithmetic::f32
                                  ? table.projection.at(slot(id.type))
                                  : table.narrow_projection[id.arithmetic]);
      }
    }
    plan_shared(table);
    plan_short(table);
    for (const Arithmetic arithmetic : abi::kArithmetics) {
      if (arithmetic != Arithmetic::f32 &&
          heads.front().prefill[arithmetic].arithmetic == arithmetic)
        plan_narrow(arithmetic, table);
    }
    if (spec_.backward) plan_backward_steps(table.backward);
  }

 private:
  /// The schedule, and whether it is a tuned one.
  template <class Schedule>
  std::pair<Schedule, bool> schedule_of(const KernelId& kernel) const {
    const bool tuned = options_.tuned.contains(kernel);
    return {std::get<Schedule>(tuned ? options_.tuned.at(kernel) : default_schedule(kernel)),
            tuned};
  }

  /// Makes the unit that kernels are added to. Several targets' tables may share it.
  void begin_unit(abi::Target provider, const std::string& name) {
    std::string full = fmt::format("{}_{}_{}", spec_.name, abi::name_of(provider), name);
    std::ranges::replace(full, '-', '_');
    std::vector<Unit>& units = library_.units;
    unit_ = std::ranges::find(units, full, &Unit::name) - units.begin();
    if (unit_ < units.size()) return;
    CpuTarget target = target_;
    target.triple = target_of(options_.compile_as.value_or(provider)).triple;
    units.push_back({full, fmt::format("{} {}", target.name, target.triple), target});
  }
  void begin_unit(const std::string& name) {
    begin_unit(provider_of(target_.id, Arithmetic::f32).value_or(target_.id), name);
  }

  template <auto define, class Args, class... Parameters>
  void add(abi::Kernel<Args>& entry, const std::string& name, Parameters... parameters) {
    Unit& unit = library_.units[unit_];
    const std::string symbol = "_" + name;
    library_.table.link(entry, unit.prefix() + symbol);
    if (std::ranges::count(unit.kernels, symbol, &Unit::Kernel::symbol) > 0) return;
    // The name of this instance of the template includes that of `define`.
    unit.recipe += fmt::format("\n{} {}", symbol, __PRETTY_FUNCTION__);
    ((unit.recipe += " " + argument_text(parameters)), ...);
    unit.kernels.push_back({symbol, [=, target = unit.target](Halide::Module& module) {
                              cpu::Kernel<Args> k(target);
                              define(k, parameters...);
                              module.append(k.finish(symbol));
                            }});
  }

  /// A product gets a unit to itself, so that the tuner can vary one without compiling the other.
  template <auto define, class Args, class... Parameters>
  void add_product(abi::Kernel<Args>& entry, const KernelId& id, const std::string& which,
                   cpu::RegisterTile tile, Parameters... parameters) {
    begin_unit(id.target, label_of(id) + which);
    add<define>(entry, "product", tile, parameters...);
  }

  void plan_prefill(const KernelId& id, abi::Products& table) {
    const auto [s, tuned] = schedule_of<cpu::PrefillSchedule>(id);
    const auto [dim, value_dim] = id.head;
    add_product<cpu::prefill_score>(table.score, id, "_score", s.score, dim, id.arithmetic);
    add_product<cpu::prefill_weighted_sum>(table.weighted_sum, id, "_weigh", s.weighted_sum,
                                           value_dim, id.arithmetic);
    table.blocking = staged_blocking(s, tuned);
    table.blocking.short_keys = s.short_keys;
    table.blocking.short_rows = s.short_rows;
    table.arithmetic = id.arithmetic;
  }

  void plan_short(abi::TargetKernels& table) {
    const cpu::ShortSchedule s = cpu::short_schedule(target_);
    begin_unit("short_score");
    add<cpu::short_score>(table.short_products.score, "product", s.tile);
    begin_unit("short_weigh");
    add<cpu::short_weighted_sum>(table.short_products.weighted_sum, "product", s.tile);
    table.short_products.blocking = staged_blocking(s, false);
    begin_unit("short_steps");
    add<cpu::short_softmax>(table.short_steps.softmax[Arithmetic::f32], "softmax");
    add<cpu::drop>(table.short_steps.drop, "drop", true);
    begin_unit("short_spec");
    add<cpu::adjust>(table.short_steps.adjust, "adjust", std::cref(spec_),
                     cpu::Adjusting::short_tile);
  }

  void plan_backward(const KernelId& id, abi::Backward& table) {
    const auto [s, tuned] = schedule_of<cpu::BackwardSchedule>(id);
    const auto [dim, value_dim] = id.head;
    add_product<cpu::prefill_score>(table.score, id, "_score", s.score, dim, id.arithmetic);
    add_product<cpu::d_logits>(table.d_logits, id, "_d_logits", s.score, value_dim, id.arithmetic);
    add_product<cpu::d_query>(table.d_query, id, "_d_query", s.sum, dim, id.arithmetic);
    add_product<cpu::d_key>(table.d_key, id, "_d_key", s.sum, dim, id.arithmetic);
    add_product<cpu::d_value>(table.d_value, id, "_d_value", s.sum, value_dim, id.arithmetic);
    table.blocking = staged_blocking(s, tuned);
    table.arithmetic = id.arithmetic;
  }

  void plan_decode(const KernelId& id, abi::Products& table) {
    const auto [s, tuned] = schedule_of<cpu::DecodeSchedule>(id);
    if (is_integer(id.arithmetic)) {
      add_product<cpu::integer_score>(table.score, id, "_score", {s.score_rows, 1}, id.type,
                                      id.arithmetic, s.streams);
      add_product<cpu::integer_weighted_sum>(table.weighted_sum, id, "_weigh", s.weighted_sum,
                                             id.type, s.streams);
    } else {
      add_product<cpu::decode_score>(table.score, id, "_score", {s.score_rows, 4}, id.head.dim,
                                     id.type, s.streams);
      add_product<cpu::decode_weighted_sum>(table.weighted_sum, id, "_weigh", s.weighted_sum,
                                            id.head.value_dim, id.type, s.streams);
    }
    table.arithmetic = id.arithmetic;
    table.blocking = {.key_block = s.key_block,
                      .tile_rows = s.max_rows,
                      .edge_rows = s.max_rows,
                      .item_rows = s.max_rows,
                      .prefetch = s.prefetch,
                      .streams = s.streams,
                      .tuned = tuned};
  }

  void plan_projection(const KernelId& id, abi::Projection& table) {
    const auto [schedule, tuned] = schedule_of<cpu::ProjectionSchedule>(id);
    add_product<cpu::project>(table.project, id, "", schedule.tile, id.type, id.arithmetic);
    table.blocking = {.tile_rows = schedule.tile.rows,
                      .tile_columns = schedule.tile.vectors * target_.lanes,
                      .row_block = schedule.row_block,
                      .column_block = schedule.column_block,
                      .depth_block = schedule.depth_block,
                      .prefetch = schedule.prefetch,
                      .tuned = tuned};
  }

  void plan_shared(abi::TargetKernels& table) {
    begin_unit("spec");
    add<cpu::adjust>(table.steps.adjust, "adjust", std::cref(spec_), cpu::Adjusting::forward);
    add<cpu::adjust>(table.adjust_chosen, "adjust_chosen", std::cref(spec_),
                     cpu::Adjusting::chosen_keys);
    if (!spec_.mask.empty()) add<cpu::classify>(table.classify, "classify", std::cref(spec_));
    begin_unit("shared");
    add<cpu::scan_mask>(table.scan_mask, "scan_mask");
    add<cpu::softmax>(table.steps.softmax[Arithmetic::f32], "softmax", Arithmetic::f32);
    add<cpu::drop>(table.steps.drop, "drop", false);
    add<cpu::rank>(table.rank, "rank");
    add<cpu::merge>(table.merge, "merge");
    add<cpu::from_logit>(table.from_logit, "from_logit");
    add<cpu::to_logit>(table.to_logit, "to_logit");
    add<cpu::summarise>(table.summarise, "summarise");
    add<cpu::rotate>(table.rotate, "rotate");
    add<cpu::normalise>(table.normalise, "normalise");
    add<cpu::gate>(table.gate, "gate");
    for (const DType type : {DType::f32, DType::f16, DType::bf16, DType::i8, DType::boolean,
                             DType::q8_0, DType::q4_0}) {
      const auto named = [&](std::string_view verb) {
        return fmt::format("{}_{}", verb, name_of(type));
      };
      const bool stored = std::ranges::count(spec_.cache_dtypes, type) > 0;
      if (!stored && is_blocked(type)) continue;
      begin_unit(named("moves"));
      add<cpu::widen>(table.widen.at(slot(type)), named("widen"), type);
      if (!stored && type != DType::f32) continue;
      add<cpu::pack>(table.pack.at(slot(type)), named("pack"), type);
      add<cpu::narrow>(table.narrow.at(slot(type)), named("narrow"), type);
    }
  }

  void plan_narrow(Arithmetic arithmetic, abi::TargetKernels& table) {
    abi::Quantisers& kernels = table.quantisers[arithmetic];
    begin_unit(fmt::format("shared_in_{}{}", name_of(arithmetic),
                           target_.zero_point(arithmetic) != 0 ? "_biased" : ""));
    add<cpu::softmax>(table.steps.softmax[arithmetic], "softmax", arithmetic);
    add<cpu::transpose>(kernels.transpose, "transpose", arithmetic);
    add<cpu::quantise_weights>(kernels.quantise_weights, "quantise_weights", arithmetic);
    if (spec_.backward && !is_integer(arithmetic)) {
      add<cpu::recompute_weights>(table.backward.recompute_weights[arithmetic], "recompute_weights",
                                  arithmetic);
    }
    for (const DType type :
         {DType::f32, DType::f16, DType::bf16, DType::i8, DType::q8_0, DType::q4_0}) {
      if (type != DType::f32 && std::ranges::count(spec_.cache_dtypes, type) == 0) continue;
      const std::string name(name_of(type));
      add<cpu::quantise>(kernels.quantise.at(slot(type)), "quantise_" + name, type, arithmetic);
      add<cpu::interleave>(kernels.interleave.at(slot(type)), "interleave_" + name, type,
                           arithmetic);
      if (!is_quantised(type))
        add<cpu::round_rows>(kernels.round_rows.at(slot(type)), "round_" + name, type, arithmetic);
    }
  }

  void plan_backward_steps(abi::BackwardSteps& table) {
    begin_unit("backward");
    add<cpu::delta>(table.delta, "delta");
    add<cpu::running_delta>(table.running_delta, "running_delta");
    add<cpu::row_gradients>(table.row_gradients, "row_gradients");
    add<cpu::restore>(table.restore, "restore");
    add<cpu::recompute_weights>(table.recompute_weights[Arithmetic::f32], "recompute_weights",
                                Arithmetic::f32);
    add<cpu::d_scores>(table.d_scores, "d_scores");
    begin_unit("spec_backward");
    add<cpu::adjust>(table.adjust, "adjust", std::cref(spec_), cpu::Adjusting::with_derivatives);
    const std::vector<dsl::Site> sites = dsl::sites_of(spec_.score);
    if (!sites.empty()) add<cpu::param_terms>(table.param_terms, "param_terms", std::cref(spec_));
    table.site_count = static_cast<int32_t>(sites.size());
    std::ranges::transform(sites, library_.table.point<int32_t>(table.sites, sites.size()).begin(),
                           &dsl::Site::param);
    // Here it would advance Halide's counter of names, and so change every object.
    const auto steps = [&] { return std::to_string(cpu::steps_with_derivatives(spec_, target_)); };
    table.steps_with_derivatives = std::stoi(Child(steps).wait());
  }

  const dsl::Spec& spec_;
  const CpuTarget& target_;
  const GenerateOptions& options_;
  Library& library_;
  size_t unit_ = 0;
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

Library plan_library(const dsl::Spec& spec, const GenerateOptions& options) {
  const std::vector<CpuTarget>& targets = options.targets;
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
    TargetPlanner(spec, targets[i], options, library).plan(kernels[i]);
  return library;
}

}  // namespace attnc::compiler
