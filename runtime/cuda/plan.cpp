#include "runtime/cuda/plan.h"

#include <algorithm>
#include <bit>

#include "runtime/base/tensor.h"

namespace attnc::runtime::cuda {

Plan::Plan(const Device& device, const Signature& signature, const Extents& largest)
    : device_(device),
      signature_(signature),
      largest_(largest),
      head_(&device.kernels().heads[choose_head(device.library(), signature)]),
      prologue_(device) {
  const attnc_library& library = device.library();
  const abi::cuda::HeadKernels& head = *head_;
  require_type(library, signature.query_type);
  require_cache_type(library, signature.cache_type);
  if (is_blocked(signature.cache_type))
    unsupported("a {} cache is not offered on CUDA; use a CPU target",
                type_name(signature.cache_type));
  if (signature.value_type != signature.cache_type) {
    unsupported("v is {}, but k is {}; on CUDA they must have one type",
                type_name(signature.value_type), type_name(signature.cache_type));
  }
  merge_ = device.load(device.kernels().merge);
  plain_ = device.load(head.plain);
  if (signature.cache_type != signature.query_type) return;
  prefill_ = device.load(head.prefill.at(kernel_type(signature.query_type)));
  decode_ = device.load(head.decode.at(kernel_type(signature.query_type)));
  groups_ = device.load(head.groups.at(kernel_type(signature.query_type)));
  dropout_ = device.load(head.dropout.at(kernel_type(signature.query_type)));
}

std::string Plan::describe() const {
  const auto origin = [](const Function& f) { return f.kernel->tuned ? "tuned" : "default"; };
  const std::string cores =
      prefill_ ? fmt::format(
                     "tensor cores for rows aligned to {} bytes, {} prefill schedule, {} "
                     "decode schedule",
                     abi::cuda::kCopyBytes, origin(prefill_), origin(decode_))
               : "no tensor cores";
  return fmt::format("{}: {} {}, {}{}", device_.library().name,
                     abi::name_of(device_.kernels().target),
                     runtime::describe(device_.library(), signature_), cores,
                     groups_ ? fmt::format(", {} schedule on warp groups", origin(groups_)) : "");
}

size_t Plan::workspace_size(const Extents& largest) const {
  Needs needs;
  for (const Function& f : {plain_, prefill_, decode_, groups_, dropout_}) {
    if (!f) continue;
    needs.include(Needs::at_most(*f.kernel, largest));
    needs.include(Needs::for_splits(f, largest, signature_.value_dim));
  }
  return size_of<Scratch>(needs);
}

Plan::Choice Plan::kernel_for(const Problem& problem, bool may_use_tma) const {
  const attnc_attention_args& a = problem.args;
  if (!prefill_ || !suits_tensor_cores(problem) || !is_aligned(a.out)) return {plain_};
  if (a.dropout != 0) return {dropout_ ? dropout_ : plain_};
  // Both kernels are correct for any lengths.
  if (mean_rows(problem) <= abi::cuda::kDecodeTiles * int64_t{decode_.kernel->rows})
    return {decode_};
  const auto maps =
      groups_ && may_use_tma ? tensor_maps_of(problem, *groups_.kernel) : std::nullopt;
  return {maps ? groups_ : prefill_, maps};
}

void Plan::check(const Problem& problem) const {
  check_options(problem);
  if (!has_work(problem)) return;
  const attnc_attention_args& a = problem.args;
  require_on_device(a.q, "q", a.stream);
  require_on_device(a.k, "k", a.stream);
  require_on_device(a.v, "v", a.stream);
  require_on_device(a.out, "out", a.stream);
}

void Plan::check_options(const Problem& problem) const {
  const attnc_library& library = device_.library();
  const attnc_attention_args& a = problem.args;
  if (problem.has_indices()) unsupported("indices are not offered on CUDA; use a CPU target");
  if (a.mask_slopes) unsupported("mask_slopes are not offered on CUDA; use a CPU target");
  if (problem.extents.sequences * a.pages_per_sequence > 2 * kMaxExtent)
    unsupported("on CUDA a page table has at most {} entries", 2 * kMaxExtent);
  device_.require_current();
  if (a.dropout != 0 && is_being_captured(a.stream))
    unsupported("dropout cannot be captured in a graph: each replay would drop the same weights");
  problem.check_pointers(library);
  // The CPU accepts a packed mask after reading it, but here the host cannot read the mask.
  if (problem.packed_axes().any()) problem.refuse_packed_mask();
  if (!has_work(problem)) return;
  require_on_device(a.lse, "lse", a.stream);
  require_on_device(a.mask, "mask", a.stream);
  require_on_device(a.k_scales, "k_scales", a.stream);
  require_on_device(a.v_scales, "v_scales", a.stream);
  require_on_device(a.q_offsets, "q_offsets", a.stream);
  require_on_device(a.kv_lengths, "kv_lengths", a.stream);
  require_on_device(a.alibi_slopes, "alibi_slopes", a.stream);
  require_on_device(a.sinks, "sinks", a.stream);
  require_on_device(a.q_starts, "q_starts", a.stream);
  require_on_device(a.kv_starts, "kv_starts", a.stream);
  if (a.pages_per_sequence > 0) require_on_device(a.page_table, "page_table", a.stream);
  for (const abi::Param& param : std::span(library.params, library.param_count)) {
    if (param.rank > 0) require_on_device(problem.array(library, param).data, param.name, a.stream);
  }
}

void Plan::run(const Problem& problem, void* workspace, const InLayer* layer) const {
  if (!has_work(problem)) return;
  Choice choice = kernel_for(problem, !layer || layer->ring_rows == 0);
  attend(problem, choice, workspace, layer);
}

void Plan::attend(const Problem& problem, Choice& choice, void* workspace,
                  const InLayer* layer) const {
  launch(problem, choice, Grid::filling(choice.attend, problem), workspace, layer);
  if (!may_hide_keys(problem, device_)) return;
  Choice repair = {plain_};
  launch(problem, repair, repair_grid(problem), workspace, layer);
}

void Plan::launch(const Problem& problem, Choice& choice, const Grid& grid, void* workspace,
                  const InLayer* layer) const {
  const attnc_library& library = device_.library();
  const Function& attend = choice.attend;
  Arena arena(workspace);
  const Scratch scratch(arena, Needs::exactly(problem, grid));
  abi::cuda::AttendArgs args = arguments_of(problem, grid, scratch, &attend != &plain_, library);
  if (layer) {
    args.covers_all = 1;
    args.head_names = layer->head_names;
  }
  if (layer && layer->ring_rows > 0) {
    args.kv_length = kMaxExtent;
    args.page_shift = std::countr_zero<uint64_t>(layer->ring_rows);
  }

  Handle stream = problem.args.stream;
  // Unless the batch is ragged, what `resolve` has written does not depend on the grid.
  if (!grid.repairs || args.owners != 0) prologue_.launch(args, grid, stream);
  const int64_t whole_tiles = grid.splits == 1 ? grid.blocks : 0;
  attend.launch({args.part_blocks + whole_tiles}, stream, args, params_of(problem, library),
                choice.maps ? *choice.maps : std::span<abi::cuda::TensorMap>());
  if (grid.parts == 0) return;
  args.part_blocks = 0;  // The blocks of `merge` all take tiles.
  const int64_t rows = problem.extents.q_length * problem.extents.group();
  merge_.launch({grid.blocks, std::min(grid.tile_rows, rows)}, stream, args);
}

void Plan::check_and_run(const Problem& problem, void* workspace, size_t size) const {
  problem.check_within(signature_, largest_);
  check(problem);
  require_workspace(workspace, size, workspace_size());
  require_on_device(workspace, "the workspace", problem.args.stream);
  run(problem, workspace);
}

void Plan::run_once(const Problem& problem) const {
  check(problem);
  if (!has_work(problem)) return;
  Choice choice = kernel_for(problem);
  Needs needs = Needs::exactly(problem, Grid::filling(choice.attend, problem));
  needs.include(Needs::exactly(problem, repair_grid(problem)));
  const auto use = [&](void* workspace) { attend(problem, choice, workspace, nullptr); };
  needs.any() ? with_workspace(size_of<Scratch>(needs), problem.args.stream, use) : use(nullptr);
}

}  // namespace attnc::runtime::cuda
