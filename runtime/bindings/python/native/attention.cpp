// Attention, its backward pass, its inspection, and the merging of its parts.
#include <nanobind/stl/vector.h>

#include <cmath>

#include "runtime/base/tensor.h"
#include "runtime/bindings/python/native/options.h"

namespace attnc::python {
namespace {

/// Whether the span of the output meets that of an input.
bool may_overwrite_input(const attnc_attention_args& a) {
  const auto span = [](const attnc_tensor& t) {
    if (!runtime::is_present(t) || runtime::is_empty(t)) return runtime::Range{};
    const auto first = reinterpret_cast<intptr_t>(t.data);
    runtime::Range bytes = {first, first + runtime::row_bytes(t)};
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t reach = (t.shape[axis] - 1) * t.strides[axis] * runtime::element_size(t.dtype);
      (reach < 0 ? bytes.begin : bytes.end) += reach;
    }
    return bytes;
  };
  const runtime::Range out = span(a.out);
  return std::ranges::any_of(std::array{&a.q, &a.k, &a.v, &a.mask, &a.k_scales, &a.v_scales},
                             [&](const attnc_tensor* t) { return !(out & span(*t)).empty(); });
}

/// One call's arguments, which every operation here reads in the same way.
class Call {
 public:
  Call(const Library& library, nb::handle q, const nb::dict& keywords, const nb::dict& params,
       nb::handle gpu = nb::none(), bool are_inert = false)
      : reader(gpu, are_inert), q_(q) {
    args.q = reader.floats(q, "q");
    args.sequences = args.q.shape[0];
    read_options(reader, keywords, args);
    reader.attach_params(library, params, args);
    require(args.dropout == 0 || !keywords.get("dropout_seed", nb::none()).is_none(),
            "dropout needs a dropout_seed: a new one each step, the same in both passes");
    args.stream = reader.stream_handle();
    options = reader.options(library, q, args.threads, args.arithmetic);
  }

  void read_keys(nb::handle k) { args.k = reader.cache(k, "k", args.cache_dtype); }
  void read_cache(nb::handle k, nb::handle v) {
    read_keys(k);
    args.v = reader.cache(v, "v", args.cache_dtype);
  }

  nb::object new_output(int64_t dim) {
    const auto [batch, heads, rows, _] = args.q.shape;
    const bool inside = args.heads_inside != 0;
    const Torch* const torch = Torch::of(q_);
    nb::object out =
        torch ? torch->empty(q_, output_shape(dim),
                             nb::make_tuple(heads * rows * dim, inside ? dim : rows * dim,
                                            inside ? heads * dim : dim, 1),
                             false)
              : package::empty_heads(q_, output_shape(dim), inside);
    args.out = reader.result(out);
    return out;
  }

  /// Returns the output that `run` writes, which is `given` unless that is None. With `with_lse`,
  /// it returns the log-sum-exp too.
  template <class Run>
  nb::object write(int64_t dim, nb::handle given, bool with_lse, Run run) {
    const nb::object out = can_write(given, dim) ? nb::borrow(given) : new_output(dim);
    const nb::object lse = with_lse ? new_lse() : nb::none();
    // The runtime writes only the rows that belong to a sequence, which a GPU alone knows.
    const auto clear_outside = [&](int64_t first, int64_t end) {
      if (first > 0 || end < args.q.shape[2]) package::clear_outside(out, lse, first, end);
    };
    if (args.q_starts && reader.stream()) clear_outside(0, 0);
    run();
    if (args.q_starts && !reader.stream())
      clear_outside(args.q_starts[0], args.q_starts[args.sequences]);

    nb::object result = given.is_none() ? out : package::deliver(out, given);
    return with_lse ? nb::make_tuple(result, lse) : result;
  }

  Reader reader;
  AttentionCall args;
  Options options;

 private:
  nb::tuple output_shape(int64_t dim) const {
    return nb::make_tuple(args.q.shape[0], args.q.shape[1], args.q.shape[2], dim);
  }

  nb::object new_lse() {
    const auto [batch, heads, rows, _] = args.q.shape;
    const Torch* const torch = Torch::of(q_);
    nb::object lse =
        torch ? torch->empty(q_, nb::make_tuple(batch, heads, rows),
                             nb::make_tuple(heads * rows, rows, 1), args.q.dtype != ATTNC_F32)
              : package::empty_lse(q_);
    args.lse = as_column(reader.result(lse));
    return lse;
  }

  bool can_write(nb::handle given, int64_t dim) {
    if (given.is_none()) return false;
    package::check_out(given, q_, output_shape(dim));
    const std::optional<attnc_tensor> view = reader.in_place(given);
    // On a GPU, all of a ragged output is cleared before the call is checked.
    if (!view || (args.q_starts && reader.stream())) return false;
    args.out = *view;
    return !may_overwrite_input(args);
  }

  nb::handle q_;
};

/// Whether PyTorch need not see a call with these arguments.
bool are_inert(const Torch& torch, std::initializer_list<nb::handle> arrays,
               const nb::dict& options, const nb::dict& params) {
  const auto is_inert = [&](nb::handle x) { return !Torch::of(x) || torch.is_inert(x); };
  for (const nb::dict* const each : {&options, &params}) {
    for (const auto [name, x] : *each) {
      if (!is_inert(x)) return false;
    }
  }
  return !torch.is_watched() && std::ranges::all_of(arrays, is_inert);
}

/// Returns None if PyTorch must see the call, unless it `is_seen` already.
nb::object attend(const Library& library, nb::handle q, nb::handle k, nb::handle v,
                  const nb::dict& options, const nb::dict& params, nb::handle out, bool with_lse,
                  bool is_seen) {
  const Torch* const torch = is_seen ? nullptr : Torch::of(q);
  if (torch && !are_inert(*torch, {q, k, v, out}, options, params)) return nb::none();
  Call call(library, q, options, params, Reader::gpu_of(q), torch != nullptr);
  call.read_cache(k, v);
  return call.write(call.args.v.shape[3], out, with_lse, [&] {
    if (!call.reader.stream()) {
      const nb::gil_scoped_release unlocked;
      attention(call.args, call.options);
      return;
    }
    const Plan plan(call.args, call.options);
    call.reader.with_workspace(plan.workspace_size(),
                               [&](void* at, size_t size) { plan.run(call.args, at, size); });
  });
}

nb::object attend_paged(const Library& library, PagedCache& cache, int64_t value_dim,
                        const std::vector<attnc_sequence>& sequences, nb::handle q,
                        const nb::dict& options, const nb::dict& params, nb::handle out,
                        bool with_lse) {
  Call call(library, q, options, params);
  require(!call.args.q_starts || call.args.sequences == std::ssize(sequences),
          "q_starts has {} entries, but it needs {}: one for each sequence, and the end",
          call.args.sequences + 1, sequences.size() + 1);
  return call.write(value_dim, out, with_lse, [&] {
    const nb::gil_scoped_release unlocked;
    cache.attention(sequences, call.args, call.options);
  });
}

/// `results` is the output, the log-sum-exp, and their gradients. It returns the gradients that
/// `wrt` names.
nb::dict attend_backward(const Library& library, nb::handle q, nb::handle k, nb::handle v,
                         const nb::dict& options, const nb::dict& params, const nb::tuple& results,
                         nb::handle wrt) {
  Call call(library, q, options, params, Reader::gpu_of(q));
  Reader& reader = call.reader;
  call.read_cache(k, v);
  call.args.out = reader.floats(results[0], "out");
  call.args.lse = reader.column(results[1], "lse");
  GradientArgs d;
  d.d_out = reader.floats(results[2], "d_out");
  if (!results[3].is_none()) d.d_lse = reader.column(results[3], "d_lse");

  const nb::dict every_param;
  for (const abi::Param& param : std::span(library.table->params, library.table->param_count))
    every_param[param.name] = params.get(param.name, nb::none());
  const auto wanted =
      nb::cast<nb::dict>(package::empty_gradients(q, k, v, options, every_param, wrt));
  const auto tensor = [&](const char* name) {
    return wanted.contains(name) ? reader.result(wanted[name]) : attnc_tensor{};
  };
  d.d_q = tensor("q");
  d.d_k = tensor("k");
  d.d_v = tensor("v");
  d.d_mask = tensor("mask");
  d.d_sinks = static_cast<float*>(tensor("sinks").data);
  std::vector<attnc_param_gradient> d_params;
  for (const auto [name, x] : wanted) {
    constexpr std::string_view kPrefix = "params.";
    if (!nb::cast<std::string_view>(name).starts_with(kPrefix)) continue;
    d_params.push_back(
        {nb::cast<const char*>(name) + kPrefix.size(), static_cast<float*>(reader.result(x).data)});
  }
  d.d_params = d_params.data();
  d.d_param_count = std::ssize(d_params);

  const Plan plan(call.args, call.options);
  reader.with_workspace(plan.backward_workspace_size(call.args, d),
                        [&](void* at, size_t size) { plan.run_backward(call.args, d, at, size); });
  return wanted;
}

std::string describe(const Library& library, nb::handle q, nb::handle k, nb::handle v,
                     const nb::dict& options, const nb::dict& params) {
  Call call(library, q, options, params, Reader::gpu_of(q));
  call.read_cache(k, v);
  const nb::object out = call.new_output(call.args.v.shape[3]);
  return Plan(call.args, call.options).describe();
}

nb::object weights(const Library& library, nb::handle q, nb::handle k, const nb::dict& options,
                   const nb::dict& params, nb::handle heads, nb::handle rows) {
  Call call(library, q, options, params);
  call.read_keys(k);
  call.options.arithmetic = nullptr;
  const AttentionCall& a = call.args;
  WeightsArgs selection;
  runtime::Shape n =
      runtime::shape_like(a.q, a.k.shape[2] * (a.page_table ? a.pages_per_sequence : 1));
  const kinds::Integers chosen(kinds::kAny);
  if (!heads.is_none()) chosen.read({call.reader, heads, "heads"}, selection.heads, n[1]);
  if (!rows.is_none()) chosen.read({call.reader, rows, "rows"}, selection.rows, n[2]);
  nb::object result = package::empty(q, nb::make_tuple(n[0], n[1], n[2], n[3]));
  selection.weights = call.reader.result(result);
  const nb::gil_scoped_release unlocked;
  attention_weights(a, selection, call.options);
  return result;
}

nb::object statistics(const Library& library, nb::handle q, nb::handle k, const nb::dict& options,
                      const nb::dict& params, nb::handle keys) {
  Call call(library, q, options, params);
  call.read_keys(k);
  call.options.arithmetic = nullptr;
  StatisticsArgs outputs;
  nb::object result = call.reader.new_statistics(q, call.args.q.shape, keys, outputs);
  const nb::gil_scoped_release unlocked;
  attention_statistics(call.args, outputs, call.options);
  return result;
}

nb::tuple merge_parts(const nb::list& outs, const nb::list& lses, const nb::dict& options) {
  const nb::object first = outs[0];
  Reader reader(Reader::gpu_of(first));
  std::vector<attnc_tensor> out_views(outs.size());
  std::vector<attnc_tensor> lse_views(outs.size());
  for (size_t p = 0; p < outs.size(); ++p) {
    out_views[p] = reader.floats(outs[p], fmt::format("outs[{}]", p).c_str());
    lse_views[p] = reader.column(lses[p], fmt::format("lses[{}]", p).c_str());
  }
  Threaded<MergeArgs> args;
  read_options(reader, options, args);
  args.parts = std::ssize(out_views);
  args.outs = out_views.data();
  args.lses = lse_views.data();
  args.stream = reader.stream_handle();
  nb::tuple results =
      nb::make_tuple(package::empty(first, first.attr("shape")), package::empty_lse(first));
  args.out = reader.result(results[0]);
  args.lse = as_column(reader.result(results[1]));
  const Options where = reader.options({}, first, args.threads);
  const nb::gil_scoped_release unlocked;
  merge(args, where);
  return results;
}

}  // namespace

void bind_attention(nb::module_& module, nb::class_<Library>& library_class) {
  const nb::arg plain;
  const auto any = nb::arg().none();
  module.attr("attention_options") = options_of<AttentionCall>();
  module.def("merge", merge_parts);
  library_class.def("attend", attend, any, any, any, plain, plain, any, plain, plain)
      .def("attend_paged", attend_paged, plain, plain, plain, any, plain, plain, any, plain)
      .def("attend_backward", attend_backward, any, any, any, plain, plain, plain, plain)
      .def("describe", describe, any, any, any, plain, plain)
      .def("weights", weights, any, any, plain, plain, any, any)
      .def("statistics", statistics, any, any, plain, plain, any);
}

}  // namespace attnc::python
