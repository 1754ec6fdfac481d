#include "compiler/emit/cuda_library.h"

#include <fmt/format.h>

#include <functional>
#include <map>
#include <span>
#include <sstream>
#include <vector>

#include "compiler/base/files.h"
#include "compiler/base/hash.h"
#include "compiler/base/process.h"
#include "compiler/cuda/common/kernels.h"
#include "compiler/emit/object_cache.h"

namespace attnc::compiler::cuda {
namespace {

namespace fs = std::filesystem;

using Compile = std::function<Compiled(const Symbol&)>;

/// One kernel, and the table entries that point to it. Targets that have the same instruction set
/// and schedule share a unit, so it is compiled once.
struct Unit {
  InstructionSet instructions;
  Compile compile;
  std::map<abi::Target, std::vector<abi::cuda::Kernel*>> entries;
};

using Units = std::map<std::string, Unit>;

class TargetPlanner {
 public:
  TargetPlanner(const dsl::Spec& spec, const GenerateOptions& options, abi::Target target,
                Units& units, DataObject& data)
      : spec_(spec),
        options_(options),
        own_target_(target),
        target_(provider_of_warp_kernels(target)),
        units_(units),
        data_(data) {}

  void plan(abi::cuda::TargetKernels& table, std::span<abi::cuda::HeadKernels> heads) {
    table.target = own_target_;
    table.spec_hides = !spec_.mask.empty() || (!spec_.score.empty() && spec_.minus_inf_hides);
    add(table.resolve, "resolve", resolve);
    add(table.scan_mask, "scan_mask", scan_mask);
    add(table.merge, "merge", merge);
    add(table.merge_results, "merge_results", merge_results);
    if (spec_.backward) {
      add(table.d_sinks, "d_sinks", d_sinks);
      add(table.write_sums, "write_sums", write_sums);
      add(table.find_spoilt, "find_spoilt", find_spoilt);
    }
    plan_layer(table);
    for (size_t i = 0; i < heads.size(); ++i) plan_head(spec_.heads[i], heads[i]);
  }

 private:
  void add(abi::cuda::Kernel& entry, const std::string& name, const Compile& compile,
           bool on_groups = false) {
    const abi::Target target = on_groups ? own_target_ : target_;
    const InstructionSet& instructions = instruction_set_of(target);
    std::string full = fmt::format("{}_{}", spec_.name, name);
    if (instructions.name != kSm80.name) full += fmt::format("_{}", instructions.name);
    Unit& unit = units_.try_emplace(full, Unit{instructions, compile}).first->second;
    unit.entries[target].push_back(&entry);
  }

  void plan_layer(abi::cuda::TargetKernels& table) {
    add(table.project, "project", project);
    add(table.append, "append", append);
    add(table.place, "place", place);
    add(table.gate, "gate", gate);
    for (const dsl::DType type : spec_.dtypes) {
      if (!suits_tensor_cores(type)) continue;
      const auto add_product = [&](auto& entries, const ProductSchedule& s) {
        add(entries.at(static_cast<size_t>(type)),
            fmt::format("project_{}_r{}c{}", name_of(type), s.rows, s.columns),
            [=, keep = options_.emit_mlir](const Symbol& symbol) {
              return tile_projection(symbol, type, s, keep);
            });
      };
      add_product(table.project_many, kManyRows);
      add_product(table.project_few, kFewRows);
    }
  }

  void add_gradient(abi::cuda::GradientKernels& table, const std::string& label, bool together,
                    const std::function<Compiled(const Symbol&, Pass)>& compile) {
    const auto add_pass = [&](abi::cuda::Kernel& entry, const std::string& name, Pass pass) {
      add(entry, name + label, [=](const Symbol& symbol) { return compile(symbol, pass); });
    };
    add_pass(table.d_rows, "d_rows_", Pass::rows);
    add_pass(table.d_queries, "d_queries_", Pass::queries);
    add_pass(table.d_keys, "d_keys_", together ? Pass::keys_and_values : Pass::keys);
    if (!together) add_pass(table.d_values, "d_values_", Pass::values);
  }

  void add_training(abi::cuda::HeadKernels& table, dsl::HeadShape head, dsl::DType type) {
    const auto slot = static_cast<size_t>(type);
    const std::string label = fmt::format("tile_{}_{}", label_of(head), name_of(type));
    const bool keep = options_.emit_mlir;
    add(table.dropout.at(slot), "dropout_" + label, [=, &spec = spec_](const Symbol& symbol) {
      return tile_dropout(symbol, spec, head, type, keep);
    });
    add_gradient(table.gradient.at(slot), label, holds_both_gradients(head),
                 [=, &spec = spec_](const Symbol& symbol, Pass pass) {
                   return tile_gradient(symbol, spec, head, type, pass, keep);
                 });
  }

  void plan_head(dsl::HeadShape head, abi::cuda::HeadKernels& table) {
    add(table.plain, "plain_" + label_of(head), [&spec = spec_, head](const Symbol& symbol) {
      return plain_attention(symbol, spec, head);
    });
    if (spec_.backward) {
      add_gradient(table.plain_gradient, "plain_" + label_of(head), true,
                   [&spec = spec_, head](const Symbol& symbol, Pass pass) {
                     return plain_gradient(symbol, spec, head, pass);
                   });
    }
    for (const dsl::DType type : spec_.dtypes) {
      if (!suits_tensor_cores(head) || !suits_tensor_cores(type)) continue;
      const auto slot = static_cast<size_t>(type);
      add_tiled(table.prefill.at(slot), {target_, Stage::prefill, head}, type);
      add_tiled(table.decode.at(slot), {target_, Stage::decode, head, type}, type);
      if (spec_.backward) add_training(table, head, type);
      if (own_target_ != target_ && suits_warp_groups(head))
        add_groups(table.groups.at(slot), {own_target_, Stage::prefill, head}, type);
    }
  }

  void add_groups(abi::cuda::Kernel& entry, const KernelId& id, dsl::DType type) {
    entry.tuned = options_.tuned.contains(id) ? 1 : 0;
    const auto s =
        std::get<GroupSchedule>(entry.tuned ? options_.tuned.at(id) : default_schedule(id));
    const auto compile = [=, &spec = spec_, keep = options_.emit_mlir](const Symbol& symbol) {
      return tile_attention(symbol, spec, id.head, type, s, keep);
    };
    add(entry,
        fmt::format("groups_{}_{}_g{}k{}s{}o{}t{}", label_of(id.head), name_of(type), s.groups,
                    s.keys, s.stages, s.overlap, s.turns),
        compile, true);
  }

  void add_tiled(abi::cuda::Kernel& entry, const KernelId& id, dsl::DType type) {
    entry.tuned = options_.tuned.contains(id) ? 1 : 0;
    if (!entry.tuned) {
      add_default(entry, id, type);
      return;
    }
    const auto tuned = std::get<TileSchedule>(options_.tuned.at(id));
    add_schedule(entry, id, type, tuned);
    if (const int room = shared_bytes(tuned, id.head); room > kLeastSharedBytes)
      add_default(smaller_than(entry, room), id, type);
  }

  void add_default(abi::cuda::Kernel& entry, const KernelId& id, dsl::DType type) {
    const auto standard = std::get<TileSchedule>(default_schedule(id));
    add_schedule(entry, id, type, standard);
    if (const auto compact = compact_prefill(id.head); compact && id.stage == Stage::prefill)
      add_schedule(smaller_than(entry, room_for_two(standard, id.head)), id, type, *compact);
  }

  /// Returns the entry that runs instead on a GPU that gives a block less than `room`.
  abi::cuda::Kernel& smaller_than(abi::cuda::Kernel& entry, int room) {
    entry.room = room;
    return data_.point<abi::cuda::Kernel>(entry.smaller, 1).front();
  }

  void add_schedule(abi::cuda::Kernel& entry, const KernelId& id, dsl::DType type,
                    const TileSchedule& s) {
    add(entry,
        fmt::format("tile_{}_{}_r{}k{}w{}s{}", label_of(id.head), name_of(type), s.rows, s.keys,
                    s.warps, s.stages),
        [=, &spec = spec_, keep = options_.emit_mlir](const Symbol& symbol) {
          return tile_attention(symbol, spec, id.head, type, s, keep);
        });
  }

  const dsl::Spec& spec_;
  const GenerateOptions& options_;
  abi::Target own_target_;
  abi::Target target_;  ///< Of every kernel but those on warp groups.
  Units& units_;
  DataObject& data_;
};

/// Returns a line with the kernel's sizes, and then its PTX.
std::string build(const std::string& name, const Unit& unit, const GenerateOptions& options,
                  const fs::path& listings) {
  const Compiled kernel = unit.compile({name, unit.instructions});
  if (options.emit_ptx) write_atomically(listings / (name + ".ptx"), {kernel.ptx});
  for (const auto& [extension, text] : kernel.stages) {
    if (extension != ".stmt" || options.emit_stmt)
      write_atomically(listings / (name + extension), {text});
  }
  return fmt::format("{} {} {} {}\n{}", kernel.threads, kernel.shared_bytes, kernel.rows,
                     kernel.columns, kernel.ptx);
}

std::string_view ptx_in(std::string_view built) { return built.substr(built.find('\n') + 1); }

void embed(const std::string& name, const Unit& unit, const std::string& built, DataObject& data) {
  const std::string_view ptx = data.store(ptx_in(built));
  for (const auto& [target, entries] : unit.entries) {
    for (abi::cuda::Kernel* const entry : entries) {
      data.point(entry->name, name);
      data.point_at(entry->ptx, ptx.data());
      entry->hash = hash_of(ptx);
      std::istringstream(built) >> entry->threads >> entry->shared_bytes >> entry->rows >>
          entry->columns;
    }
  }
}

void add_cubins(const fs::path& ptxas, const Units& units, const std::vector<std::string>& built,
                const GenerateOptions& options, const fs::path& work, DataObject& data) {
  std::vector<Compilation> compilations;
  std::vector<std::span<abi::cuda::Kernel* const>> users;
  for (size_t i = 0; const auto& [name, unit] : units) {
    const std::string_view ptx = ptx_in(built[i++]);
    for (const auto& [target, entries] : unit.entries) {
      const std::string gpu(abi::name_of(target));
      const std::string stem = work / fmt::format("{}.{}", name, gpu);
      const auto assemble = [=] {
        write_atomically(stem + ".ptx", {ptx});
        run_program({ptxas, "--gpu-name", gpu, stem + ".ptx", "-o", stem});
        return read_file(stem);
      };
      compilations.push_back({fmt::format("{}{}\n{}", recipe_of(ptxas), gpu, ptx), assemble});
      users.emplace_back(entries);
    }
  }
  for (size_t i = 0; const std::string& cubin : compile_or_reuse(compilations, options)) {
    const char* const stored = data.store(cubin).data();
    for (abi::cuda::Kernel* const entry : users[i++]) data.point_at(entry->cubin, stored);
  }
}

}  // namespace

void add_kernels(const dsl::Spec& spec, const GenerateOptions& options, Library& library,
                 const fs::path& work, const fs::path& listings) {
  DataObject& data = library.table;
  Units units;
  library.root->cuda_target_count = std::ssize(options.cuda_targets);
  const auto tables =
      data.point<abi::cuda::TargetKernels>(library.root->cuda_targets, options.cuda_targets.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    TargetPlanner(spec, options, options.cuda_targets[i], units, data)
        .plan(tables[i], data.point<abi::cuda::HeadKernels>(tables[i].heads, spec.heads.size()));
  }

  // A unit's name tells its head, type and schedule. A plain function cannot read the spec.
  std::vector<Compilation> compilations;
  for (const auto& [name, unit] : units) {
    const bool plain = unit.compile.target<Compiled (*)(const Symbol&)>() != nullptr;
    compilations.push_back({fmt::format("{} {} {}", spec.name, name, plain ? "" : recipe_of(spec)),
                            [&] { return build(name, unit, options, listings); }});
  }
  const std::vector<std::string> built = compile_or_reuse(compilations, options);
  for (size_t i = 0; const auto& [name, unit] : units) embed(name, unit, built[i++], data);
  if (const std::optional<fs::path> ptxas = find_on_path("ptxas"); ptxas && options.cubins)
    add_cubins(*ptxas, units, built, options, work, data);
}

std::string mlir_version() { return ATTNC_MLIR_VERSION; }

}  // namespace attnc::compiler::cuda
