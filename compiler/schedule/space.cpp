#include "compiler/schedule/space.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <sstream>
#include <stdexcept>

#include "dsl/language/identifier.h"

namespace attnc::compiler {
namespace {

using cpu::BackwardSchedule;
using cpu::DecodeSchedule;
using cpu::PrefillSchedule;
using cpu::ProjectionSchedule;
using cpu::RegisterTile;
using cuda::GroupSchedule;
using cuda::TileSchedule;

constexpr int kMaxTileSide = 16;
constexpr int64_t kFloat = sizeof(float);

constexpr std::initializer_list<int> kTileRows = {2, 3, 4, 5, 6, 8, 12};
constexpr std::initializer_list<int> kTileVectors = {1, 2, 3, 4, 5, 6, 8};

std::vector<Knob> knobs(PrefillSchedule& s) {
  return {{"score_rows", &s.score.rows, 1, kMaxTileSide, kTileRows, true},
          {"score_vectors", &s.score.vectors, 1, kMaxTileSide, kTileVectors},
          {"weigh_rows", &s.weighted_sum.rows, 1, kMaxTileSide, kTileRows, true},
          {"weigh_vectors", &s.weighted_sum.vectors, 1, kMaxTileSide, kTileVectors},
          {"key_block", &s.key_block, 4, abi::kMaxKeyBlock, {64, 96, 128, 192, 256}},
          {"tile_rows", &s.tile_rows, 1, 256, {24, 48, 60, 96}, true},
          {"edge_rows", &s.edge_rows, 1, 256, {12, 24, 30, 48}},
          {"item_rows", &s.item_rows, 1, 2048, {192, 384, 768, 1536}},
          {"prefetch", &s.prefetch, 0, 1, {0, 1}},
          {"short_keys", &s.short_keys, 0, 1 << 20, {0, 32, 64, 128, 256, 512, 1024}},
          {"short_rows", &s.short_rows, 0, 1 << 20, {0, 32, 64, 128}}};
}

std::vector<Knob> knobs(DecodeSchedule& s) {
  return {{"score_rows", &s.score_rows, 1, kMaxTileSide, {2, 4, 8}},
          {"weigh_rows", &s.weighted_sum.rows, 1, kMaxTileSide, {2, 4, 8}, true},
          {"weigh_vectors", &s.weighted_sum.vectors, 1, kMaxTileSide, kTileVectors},
          {"key_block", &s.key_block, 4, abi::kMaxKeyBlock, {16, 32, 64, 128, 256}, true},
          {"streams", &s.streams, 1, abi::Lookahead::kMaxStreams, {2, 4}},
          {"prefetch", &s.prefetch, 0, 1, {0, 1}}};
}

std::vector<Knob> knobs(ProjectionSchedule& s) {
  return {{"tile_rows", &s.tile.rows, 1, kMaxTileSide, kTileRows, true},
          {"tile_vectors", &s.tile.vectors, 1, kMaxTileSide, kTileVectors},
          {"row_block", &s.row_block, 1, abi::kMaxRowBlock, {48, 96, 120, 192, 384}},
          {"column_block", &s.column_block, 4, 4096, {64, 128, 192, 256, 384, 768}},
          {"depth_block", &s.depth_block, 1, abi::kMaxDepthBlock, {128, 192, 256, 384, 512, 1024}},
          {"prefetch", &s.prefetch, 0, 1, {0, 1}}};
}

std::vector<Knob> knobs(BackwardSchedule& s) {
  return {{"score_rows", &s.score.rows, 1, kMaxTileSide, kTileRows, true},
          {"score_vectors", &s.score.vectors, 1, kMaxTileSide, kTileVectors},
          {"sum_rows", &s.sum.rows, 1, kMaxTileSide, kTileRows, true},
          {"sum_vectors", &s.sum.vectors, 1, kMaxTileSide, kTileVectors},
          {"key_block", &s.key_block, 4, abi::kMaxKeyBlock, {48, 64, 96, 128, 192, 256}},
          {"tile_rows", &s.tile_rows, 1, 256, {48, 72, 96, 144, 192}, true},
          {"edge_rows", &s.edge_rows, 1, 256, {12, 24, 48}},
          {"item_rows", &s.item_rows, 1, 2048, {192, 288, 384, 576, 768}},
          {"prefetch", &s.prefetch, 0, 1, {0, 1}}};
}

std::vector<Knob> knobs(TileSchedule& s) {
  return {{"rows", &s.rows, cuda::kMmaSide, 256, {16, 32, 64, 128, 256}, true},
          {"warps", &s.warps, 1, 8, {1, 2, 4, 8}},
          {"keys", &s.keys, cuda::kMmaSide, 128, {16, 32, 64, 128}},
          {"stages", &s.stages, 1, 4, {1, 2, 3, 4}}};
}

std::vector<Knob> knobs(GroupSchedule& s) {
  return {{"groups", &s.groups, 1, 3, {1, 2, 3}, true},
          {"keys", &s.keys, cuda::kMmaSide, 256, {64, 80, 96, 128, 144, 160, 176, 192, 256}},
          {"stages", &s.stages, 1, 4, {2, 3, 4}},
          {"overlap", &s.overlap, 0, 1, {0, 1}},
          {"turns", &s.turns, 0, 1, {0, 1}}};
}

/// The registers that a consumer has left beside its sums, its scores and any weights that it owes.
int spare_registers(const GroupSchedule& s, dsl::HeadShape head) {
  constexpr std::array kRegisters = {255, 240, 160};
  return kRegisters.at(s.groups - 1) - accumulators(s.tiles(), head) - (s.overlap * s.keys / 4);
}

/// Keeps the first rule that is broken.
struct Rules {
  void require(bool holds, std::string_view rule) {
    if (!holds && !broken) broken = rule;
  }
  void multiple(std::string_view name, int value, std::string_view of, int unit) {
    if (value % unit != 0)
      require(false, fmt::format("{} must be a multiple of {} ({})", name, of, unit));
  }

  int lanes() const { return target_of(kernel.target).lanes; }

  /// Prefill and the backward pass.
  void operator()(const auto& s) {
    multiple("key_block", s.key_block, "the vector's lanes", lanes());
    multiple("tile_rows", s.tile_rows, "edge_rows", s.edge_rows);
    require(s.item_rows >= s.tile_rows, "item_rows must be at least tile_rows");
    if (kernel.stage == Stage::backward)
      multiple("edge_rows", s.edge_rows, "the rows in a word", per_word(kernel.arithmetic));
  }
  void operator()(const DecodeSchedule& s) {
    multiple("key_block", s.key_block, "the vector's lanes", lanes());
    require(std::has_single_bit(static_cast<unsigned>(s.score_rows)),
            "score_rows must be a power of two");
    if (!is_integer(kernel.arithmetic)) return;
    require(s.weighted_sum.vectors == 2, "weigh_vectors must be 2 in an integer arithmetic");
    require(std::has_single_bit(static_cast<unsigned>(s.weighted_sum.rows)),
            "weigh_rows must be a power of two in an integer arithmetic");
  }
  void operator()(const ProjectionSchedule& s) {
    multiple("row_block", s.row_block, "tile_rows", s.tile.rows);
    multiple("column_block", s.column_block, "the tile's width", s.tile.vectors * lanes());
  }
  void operator()(const TileSchedule& s) {
    const int room = (kernel.target == abi::Target::sm_80 ? 163 : 227) * 1024;
    require(cuda::suits_tensor_cores(kernel.head), "this head has no tensor-core kernel");
    multiple("rows", s.rows, "16 for each warp", cuda::kMmaSide * s.warps);
    multiple("keys", s.keys, "a product's depth", cuda::kMmaSide);
    require(accumulators(s, kernel.head) <= 256, "a warp has too many rows for its registers");
    require(shared_bytes(s, kernel.head) <= room, "the tiles do not fit in shared memory");
  }
  void operator()(const GroupSchedule& s) {
    require(cuda::suits_warp_groups(kernel.head), "this head has no kernel on warp groups");
    require(spare_registers(s, kernel.head) >= 16, "a group has too many keys for its registers");
    // The barriers take the first kilobyte.
    require(shared_bytes(s.tiles(), kernel.head) <= 226 * 1024,
            "the tiles do not fit in shared memory");
    multiple("keys", s.keys, "a product's depth", cuda::kMmaSide);
  }

  KernelId kernel;
  std::optional<std::string> broken;
};

struct Promise {
  /// Two multiply-add pipes of latency four need eight sums, unless the row has too few vectors.
  bool is_full(RegisterTile tile, int widest) const {
    return fits_registers(target, tile, arithmetic) && tile.vectors <= widest &&
           tile.rows * tile.vectors >= std::min(8, 4 * widest);
  }
  int64_t bytes(int64_t count, int vectors) const {
    return count * vectors * target.lanes * kFloat / per_word(arithmetic);
  }

  // A panel is the vector operand of one column of tiles, which every row of tiles reads again.
  bool operator()(const PrefillSchedule& s) const {
    const int64_t row = (head.dim + head.value_dim) * kFloat;
    return is_full(s.score, s.key_block / target.lanes) &&
           is_full(s.weighted_sum, target.vectors_in(head.value_dim)) &&
           bytes(s.key_block, s.weighted_sum.vectors) <= 2 * machine.l1_bytes &&
           (s.key_block + s.tile_rows) * row + s.key_block * kFloat * s.tile_rows <=
               machine.l2_bytes;
  }
  bool operator()(const BackwardSchedule& s) const {
    const int64_t row = (head.dim + head.value_dim) * kFloat;
    return is_full(s.score, s.key_block / target.lanes) &&
           is_full(s.sum, target.vectors_in(std::max(head.dim, head.value_dim))) &&
           bytes(std::max(s.key_block, s.tile_rows), s.sum.vectors) <= 2 * machine.l1_bytes &&
           (2 * s.key_block + s.tile_rows) * row + 2 * kFloat * s.key_block * s.tile_rows <=
               2 * machine.l2_bytes;
  }
  bool operator()(const DecodeSchedule& s) const {
    return is_full(s.weighted_sum, target.vectors_in(head.value_dim)) &&
           s.score_rows <= target.lanes &&
           kFloat * s.key_block * (head.dim + head.value_dim) <= machine.l2_bytes;
  }
  bool operator()(const ProjectionSchedule& s) const {
    return is_full(s.tile, kMaxTileSide) &&
           bytes(s.depth_block, s.tile.vectors) <= 4 * machine.l1_bytes &&
           kFloat * s.row_block * s.depth_block / per_word(arithmetic) <= machine.l2_bytes / 2;
  }
  // Fragments and addresses take a quarter of a thread's 255 registers.
  bool operator()(const TileSchedule& s) const { return accumulators(s, head) <= 192; }
  bool operator()(const GroupSchedule& s) const { return spare_registers(s, head) >= 32; }

  CpuTarget target;
  dsl::HeadShape head;
  abi::Arithmetic arithmetic;
  const Machine& machine;
};

std::vector<KernelId> tensor_core_kernels(const dsl::Spec& spec, abi::Target target) {
  std::vector<dsl::DType> types = spec.dtypes;
  std::erase_if(types, [](dsl::DType type) { return !cuda::suits_tensor_cores(type); });
  std::vector<KernelId> kernels;
  for (const dsl::HeadShape head : spec.heads) {
    if (types.empty() || !cuda::suits_tensor_cores(head)) continue;
    const abi::Target provider = provider_of_warp_kernels(target);
    kernels.push_back({provider, Stage::prefill, head});
    for (const dsl::DType type : types) kernels.push_back({provider, Stage::decode, head, type});
    if (target != provider && cuda::suits_warp_groups(head))
      kernels.push_back({target, Stage::prefill, head});
  }
  return kernels;
}

/// Decode reads no part of a block.
bool is_offered_in_f32(const KernelId& kernel) {
  return kernel.stage != Stage::decode || !is_blocked(kernel.type) ||
         kernel.head.has_whole_blocks();
}

}  // namespace

std::string KernelId::text() const {
  std::string text =
      fmt::format("{} {}", abi::name_of(target), kStageNames.at(static_cast<size_t>(stage)));
  if (has_head()) {
    text += head.dim == dsl::HeadShape::kAny ? " d=any" : fmt::format(" d={}", head.dim);
    if (head.value_dim != head.dim) text += fmt::format(" dv={}", head.value_dim);
  }
  if (has_type()) text += fmt::format(" {}", name_of(type));
  if (arithmetic != abi::Arithmetic::f32)
    text += fmt::format(" arithmetic={}", name_of(arithmetic));
  return text;
}

std::optional<KernelId> kernel_on(abi::Target target, KernelId wanted) {
  const bool rounds = wanted.arithmetic == abi::Arithmetic::bf16 &&
                      (wanted.stage == Stage::backward ||
                       (wanted.stage == Stage::projection && wanted.type == dsl::DType::bf16));
  const bool on_integers = wanted.stage == Stage::decode && is_integer(wanted.arithmetic) &&
                           is_quantised(wanted.type) && wanted.head.has_whole_blocks();
  const bool in_integers = wanted.stage == Stage::projection && is_integer(wanted.arithmetic);
  const bool offered = (wanted.arithmetic == abi::Arithmetic::f32 && is_offered_in_f32(wanted)) ||
                       wanted.stage == Stage::prefill || rounds || on_integers || in_integers;
  const std::optional<abi::Target> provider = provider_of(target, wanted.arithmetic);
  if (!offered || !provider) return std::nullopt;
  wanted.target = *provider;
  if (on_integers) wanted.head = {};
  if (in_integers) wanted.type = dsl::DType::f32;
  return wanted;
}

std::vector<KernelId> kernels_of(const dsl::Spec& spec, abi::Target target) {
  if (is_cuda(target)) return tensor_core_kernels(spec, target);
  std::vector<KernelId> kernels;
  for (const abi::Arithmetic arithmetic : abi::kArithmetics) {
    if (!spec.wants(arithmetic)) continue;
    const auto add = [&](Stage stage, dsl::HeadShape head, dsl::DType type = dsl::DType::f32) {
      const auto kernel = kernel_on(target, {target, stage, head, type, arithmetic});
      if (kernel && std::ranges::count(kernels, *kernel) == 0) kernels.push_back(*kernel);
    };
    for (const dsl::HeadShape head : spec.heads) {
      add(Stage::prefill, head);
      if (spec.backward) add(Stage::backward, head);
      for (const dsl::DType type : spec.cache_dtypes) add(Stage::decode, head, type);
    }
    // A narrow projection reads weights that were rounded when they were packed.
    const bool narrow = arithmetic != abi::Arithmetic::f32;
    for (const dsl::DType type : narrow ? std::vector{dsl::DType::bf16} : spec.dtypes)
      add(Stage::projection, {}, type);
  }
  return kernels;
}

Schedule default_schedule(const KernelId& kernel) {
  if (kernel.target == abi::Target::sm_90a) return cuda::default_groups(kernel.head);
  if (is_cuda(kernel.target)) {
    return kernel.stage == Stage::prefill ? cuda::default_prefill(kernel.head)
                                          : cuda::default_decode(kernel.head);
  }
  const CpuTarget& target = target_of(kernel.target);
  switch (kernel.stage) {
    case Stage::prefill: return cpu::default_prefill(target, kernel.head, kernel.arithmetic);
    case Stage::decode:
      return is_integer(kernel.arithmetic) ? cpu::default_integer_decode(target)
                                           : cpu::default_decode(target, kernel.head, kernel.type);
    case Stage::backward: return cpu::default_backward(target, kernel.head, kernel.arithmetic);
    default: return cpu::default_projection(target, kernel.arithmetic);
  }
}

std::vector<Knob> knobs_of(Schedule& schedule) {
  return std::visit([](auto& s) { return knobs(s); }, schedule);
}

void set_knob(Schedule& schedule, std::string_view name, int64_t value) {
  const std::vector<Knob> all = knobs_of(schedule);
  const auto knob = std::ranges::find(all, name, &Knob::name);
  if (knob == all.end()) {
    std::vector<std::string_view> names(all.size());
    std::ranges::transform(all, names.begin(), &Knob::name);
    throw std::invalid_argument(fmt::format(
        "a {} schedule has no '{}'; it has {}",
        schedule.index() >= kStageNames.size() ? "tensor-core" : kStageNames.at(schedule.index()),
        name, fmt::join(names, ", ")));
  }
  if (value < knob->least || value > knob->most) {
    throw std::invalid_argument(
        fmt::format("{} is {}; it must be from {} to {}", name, value, knob->least, knob->most));
  }
  *knob->value = static_cast<int>(value);
}

Schedule with_knobs(Schedule schedule, const std::string& text) {
  std::string words = dsl::lower_case(text);
  std::ranges::replace_if(words, [](char c) { return c == ',' || c == '='; }, ' ');
  std::istringstream items(words);
  for (std::string name; items >> name;) {
    int64_t value = 0;
    if (!(items >> value)) throw std::invalid_argument(fmt::format("write {}=INTEGER", name));
    set_knob(schedule, name, value);
  }
  return schedule;
}

std::string text_of(Schedule schedule, std::optional<Schedule> base) {
  std::vector<std::string> items;
  const std::vector<Knob> all = knobs_of(schedule);
  for (size_t i = 0; i < all.size(); ++i) {
    if (base && *knobs_of(*base)[i].value == *all[i].value) continue;
    items.push_back(fmt::format("{}={}", all[i].name, *all[i].value));
  }
  return fmt::to_string(fmt::join(items, ","));
}

std::optional<std::string> fault_of(const KernelId& kernel, const Schedule& schedule) {
  Rules rules = {kernel};
  std::visit(rules, schedule);
  return rules.broken;
}

bool is_promising(const KernelId& kernel, const Schedule& schedule, const Machine& machine) {
  // The general kernel is judged as if it were for a common large head.
  const dsl::HeadShape head =
      kernel.head.dim == dsl::HeadShape::kAny ? dsl::HeadShape{128, 128} : kernel.head;
  const CpuTarget cpu = is_cuda(kernel.target) ? CpuTarget{} : target_of(kernel.target);
  return !fault_of(kernel, schedule) &&
         std::visit(Promise{cpu, head, kernel.arithmetic, machine}, schedule);
}

}  // namespace attnc::compiler
