#include "runtime/cuda/backward.h"

#include <cmath>
#include <utility>

#include "runtime/call/results.h"

namespace attnc::runtime::cuda {
namespace {

using abi::cuda::Cell;
using abi::cuda::GradientArgs;
using abi::cuda::GradientKernels;
using abi::cuda::RowRecord;

int64_t rows_in(const attnc_tensor& t) { return t.shape[kBatch] * t.shape[kHead] * t.shape[kRow]; }

attnc_tensor as_row(float* data, int64_t count) {
  return attnc_bhsd(data, ATTNC_F32, 1, 1, 1, count);
}

/// Returns the bits that a sum of this many terms leaves for each, with a few to spare for a score
/// that reads one param in several places.
int32_t precision_for(double terms) { return 59 - std::ilogb(std::max(terms, 1.0)); }

}  // namespace

/// One run, and the workspace that it carves. The kernels use the scratch in turn.
class BackwardPlan::Call {
 public:
  Call(Arena& arena, const BackwardPlan& plan, const Problem& problem,
       const attnc_gradient_args& gradients)
      : plan_(plan),
        device_(plan.forward_.device()),
        problem_(problem),
        wanted_(gradients),
        params_(device_.library(), problem, gradients),
        stream_(problem.args.stream),
        records_(arena.take<RowRecord>(rows_in(problem.args.q))),
        spoilt_(arena.take<int32_t>(1)),
        scratch_(arena.take<std::byte>(i64(size_of<Scratch>(plan.needs(problem.extents))))),
        cells_(arena.take<Cell>(std::max(rows_in(wanted_.d_mask) * wanted_.d_mask.shape[kColumn],
                                         std::ranges::max(params_.elements)))) {}

  void run() {
    zero_what_no_block_writes();
    const GradientKernels& plain = plan_.forward_.head().plain_gradient;
    if (is_present(wanted_.d_mask)) sum(plain, GradientArgs::kMask, wanted_.d_mask);
    for (size_t n = 0; n < params_.list.size(); ++n)
      sum(plain, params_.indices.at(n), as_row(params_.list[n].data, params_.elements.at(n)));

    find_gradients(suits_tensor_cores() ? plan_.on_tensor_cores() : plain);
    if (!has_work(problem_) || !may_hide_keys(problem_, device_)) return;

    zero(spoilt_, sizeof(int32_t));
    const attnc_tensor d_sinks =
        as_row(wanted_.d_sinks, wanted_.d_sinks ? problem_.extents.heads : 0);
    for (const attnc_tensor& t : {wanted_.d_q, wanted_.d_k, wanted_.d_v, d_sinks})
      for_each_element(device_.kernels().find_spoilt, t, spoilt_);
    repairs_ = true;
    find_gradients(plain);
  }

 private:
  static int64_t i64(size_t size) { return static_cast<int64_t>(size); }

  void find_gradients(const GradientKernels& kernels) {
    const bool of_keys = is_present(wanted_.d_k);
    const bool of_values = is_present(wanted_.d_v);
    const bool apart = kernels.d_values.name != nullptr;
    if (is_present(wanted_.d_q)) differentiate(kernels, kernels.d_queries, Takes::rows);
    if (of_keys || (of_values && !apart)) differentiate(kernels, kernels.d_keys, Takes::keys);
    if (of_values && apart) differentiate(kernels, kernels.d_values, Takes::keys);
    if (wanted_.d_sinks && problem_.extents.heads > 0) sum_sinks(kernels);
  }

  bool suits_tensor_cores() const {
    const std::array tensors = {wanted_.d_out, wanted_.d_q, wanted_.d_k, wanted_.d_v};
    return plan_.on_tensor_cores().d_rows.name && cuda::suits_tensor_cores(problem_) &&
           std::ranges::all_of(tensors, is_aligned);
  }

  void zero(const void* memory, int64_t bytes) const {
    if (bytes > 0) driver().fill_on_stream(address_of(memory), 0, bytes, stream_);
  }

  /// Without `cells`, this writes zeros.
  void write_sums(const attnc_tensor& to, const Cell* cells = nullptr,
                  int32_t precision = 0) const {
    for_each_element(device_.kernels().write_sums, to, cells, precision);
  }

  void for_each_element(const abi::cuda::Kernel& kernel, const attnc_tensor& to, const void* cells,
                        int32_t precision = 0) const {
    if (!is_present(to) || is_empty(to)) return;
    constexpr int64_t kBlockElements = 4096;
    const int64_t block_rows = ceil_div(kBlockElements, to.shape[kColumn]);
    device_.load(kernel).launch(
        {ceil_div(rows_in(to), block_rows)}, stream_,
        abi::cuda::WriteSumsArgs{view_of(to), address_of(cells), kernel_type(to.dtype), precision,
                                 i32(to.shape[kHead]), i32(to.shape[kRow]), i32(to.shape[kColumn]),
                                 i32(rows_in(to)), i32(block_rows)});
  }

  void zero_what_no_block_writes() const {
    if (problem_.args.q_starts) {
      write_sums(wanted_.d_q);
      if (wanted_.d_sinks) zero(records_, rows_in(problem_.args.q) * i64(sizeof(RowRecord)));
    }
    if (has_work(problem_) && !has_lists(problem_)) return;
    write_sums(wanted_.d_k);
    write_sums(wanted_.d_v);
  }

  GradientArgs arguments() const {
    const Extents& e = problem_.extents;
    const int64_t record = sizeof(RowRecord);
    const int64_t head = e.q_length * e.group() * record;
    return {.d_out = view_of(wanted_.d_out),
            .d_lse = view_of(wanted_.d_lse),
            .d_q = view_of(wanted_.d_q),
            .d_k = view_of(wanted_.d_k),
            .d_v = view_of(wanted_.d_v),
            .records = {address_of(records_), problem_.args.q_starts ? 0 : e.kv_heads * head, head,
                        record},
            .d_sinks = address_of(wanted_.d_sinks),
            .spoilt = address_of(spoilt_),
            .summand = GradientArgs::kNothing};
  }

  void launch(const GradientKernels& kernels, const abi::cuda::Kernel& kernel, Takes takes,
              GradientArgs args) {
    if (!has_work(problem_)) return;
    Grid grid(kernel, problem_, takes);
    if (repairs_) grid = grid.for_repair();
    if (grid.blocks == 0) return;
    Arena arena(scratch_);
    const Scratch scratch(arena, Needs::exactly(problem_, grid));
    const bool tensor_cores = &kernels == &plan_.on_tensor_cores();
    args.attend = arguments_of(problem_, grid, scratch, tensor_cores, device_.library());
    args.attend.headroom = 0;
    const std::pair tiling(&kernels, takes);
    if (std::exchange(prepared_, tiling) != tiling)
      plan_.forward_.prologue().launch(args.attend, grid, stream_);
    device_.load(kernel).launch({grid.blocks}, stream_, args,
                                params_of(problem_, device_.library()));
  }

  /// The two families round their logits differently, so neither may read the other's records.
  void make_records(const GradientKernels& kernels) {
    if (std::exchange(recorded_, &kernels) != &kernels)
      launch(kernels, kernels.d_rows, Takes::rows, arguments());
  }

  void differentiate(const GradientKernels& kernels, const abi::cuda::Kernel& kernel, Takes takes) {
    make_records(kernels);
    launch(kernels, kernel, takes, arguments());
  }

  void sum(const GradientKernels& plain, int32_t summand, const attnc_tensor& to) {
    if (is_empty(to)) return;
    const auto [batch, heads, rows, columns] = to.shape;
    const attnc_tensor dense =
        broadcast(attnc_bhsd(nullptr, ATTNC_F32, batch, heads, rows, columns));
    const auto stride = [&](Axis a) { return dense.strides[a] * i64(sizeof(Cell)); };
    GradientArgs args = arguments();
    args.d_q = {};
    args.cells = {address_of(cells_), stride(kBatch), stride(kHead), stride(kRow)};
    args.cell_stride = i32(stride(kColumn));
    args.summand = summand;
    args.precision = precision_for(static_cast<double>(rows_in(problem_.args.q)) *
                                   static_cast<double>(problem_.extents.kv_length));
    make_records(plain);
    zero(cells_, rows_in(to) * columns * i64(sizeof(Cell)));
    for (const int32_t is_adding : {0, 1}) {
      args.is_adding = is_adding;
      launch(plain, plain.d_queries, Takes::rows, args);
    }
    write_sums(to, cells_, args.precision);
  }

  void sum_sinks(const GradientKernels& kernels) {
    make_records(kernels);
    GradientArgs args = arguments();
    args.attend.batch = i32(problem_.args.q.shape[kBatch]);
    args.attend.group = i32(problem_.extents.group());
    args.attend.q_length = i32(problem_.extents.q_length);
    device_.load(device_.kernels().d_sinks).launch({problem_.extents.heads}, stream_, args);
  }

  const BackwardPlan& plan_;
  const Device& device_;
  const Problem& problem_;
  const attnc_gradient_args& wanted_;
  WantedParams params_;
  Handle stream_;
  RowRecord* records_;
  int32_t* spoilt_;
  std::byte* scratch_;
  Cell* cells_;
  bool repairs_ = false;
  const GradientKernels* recorded_ = nullptr;
  std::pair<const GradientKernels*, Takes> prepared_;
};

BackwardPlan::BackwardPlan(const Plan& forward) : forward_(forward) {
  if (!forward.head().plain_gradient.d_rows.name) refuse_backward(forward.device().library());
}

const GradientKernels& BackwardPlan::on_tensor_cores() const {
  return forward_.head().gradient.at(kernel_type(forward_.signature().query_type));
}

Needs BackwardPlan::needs(const Extents& largest) const {
  Needs all;
  for (const GradientKernels* each : {&forward_.head().plain_gradient, &on_tensor_cores()}) {
    if (!each->d_rows.name) continue;
    all.include(Needs::at_most(each->d_rows, largest, Takes::rows));
    all.include(Needs::at_most(each->d_keys, largest, Takes::keys));
  }
  return all;
}

size_t BackwardPlan::workspace_size(const Problem& problem,
                                    const attnc_gradient_args& gradients) const {
  if (is_present(gradients.d_mask)) check_extents(gradients.d_mask, "d_mask");
  for (const attnc_tensor& t : {problem.args.q, problem.args.k, gradients.d_mask}) {
    const int64_t heads = t.shape[kBatch] * t.shape[kHead];
    if (t.shape[kRow] > 0 && heads > 2 * kMaxExtent / t.shape[kRow])
      unsupported("on CUDA a gradient has at most {} rows in all; divide the call", 2 * kMaxExtent);
  }
  return size_of<Call>(*this, problem, gradients);
}

void BackwardPlan::check(const Problem& problem, const attnc_gradient_args& g) const {
  check_gradients(problem.args, g);
  forward_.check(problem);
  const WantedParams params(forward_.device().library(), problem, g);
  check_data(params.list);
  Handle stream = problem.args.stream;
  require_on_device(g.d_out, "d_out", stream);
  require_on_device(g.d_lse, "d_lse", stream);
  require_on_device(g.d_q, "d_q", stream);
  require_on_device(g.d_k, "d_k", stream);
  require_on_device(g.d_v, "d_v", stream);
  require_on_device(g.d_mask, "d_mask", stream);
  require_on_device(as_row(g.d_sinks, problem.extents.heads), "d_sinks", stream);
  for (const attnc_param_gradient& each : params.list)
    require_on_device(each.data, each.name, stream);
}

void BackwardPlan::run(const Problem& problem, const attnc_gradient_args& gradients,
                       void* workspace) const {
  Arena arena(workspace);
  Call(arena, *this, problem, gradients).run();
}

void BackwardPlan::check_and_run(const Problem& problem, const attnc_gradient_args& gradients,
                                 void* workspace, size_t size) const {
  problem.check_within(forward_.signature(), forward_.largest());
  check(problem, gradients);
  require_workspace(workspace, size, workspace_size(problem, gradients));
  require_on_device(workspace, "the workspace", problem.args.stream);
  run(problem, gradients, workspace);
}

void BackwardPlan::run_once(const Problem& problem, const attnc_gradient_args& gradients) const {
  check(problem, gradients);
  with_workspace(workspace_size(problem, gradients), problem.args.stream,
                 [&](void* workspace) { run(problem, gradients, workspace); });
}

}  // namespace attnc::runtime::cuda
