#include "runtime/bindings/python/native/layer.h"

#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "runtime/bindings/python/native/layer_config.h"
#include "runtime/call/layer/pruning.h"
#include "runtime/call/layer/roles.h"

namespace attnc::python {
namespace {

struct BoundLayer {
  Library library;
  Layer layer;
};

BoundLayer make_layer(const Library& library, const nb::dict& fields, bool in_torch,
                      const std::optional<Stream>& stream) {
  const LayerFields given(fields);
  const char* const arithmetic = text_or_null(fields["arithmetic"]);
  const nb::gil_scoped_release unlocked;
  return {library, Layer(given.config, stream ? options_for(library, *stream)
                                              : options_for(library, 0, in_torch, arithmetic))};
}

/// attnc_layer_args, from a dict.
struct LayerCall {
  LayerCall(const Library& library, const nb::dict& fields)
      : params(fill_params(library, fields["params"], views)) {
    const attnc_tensor x = views.tensor(fields["x"]);
    args.x = static_cast<const float*>(x.data);
    args.dtype = x.dtype;
    args.y = const_cast<float*>(views.data<float>(fields["y"]));
    args.batch = nb::cast<int64_t>(fields["batch"]);
    args.length = nb::cast<int64_t>(fields["length"]);
    args.starts = views.data<int32_t>(fields["starts"]);
    if (fields.contains("causal"))
      (nb::cast<bool>(fields["causal"]) ? args.causal : args.bidirectional) = 1;
    if (fields.contains("positions")) args.positions = views.data<int32_t>(fields["positions"]);
    if (fields.contains("context")) {
      const attnc_tensor context = views.tensor(fields["context"]);
      args.context = context.data;
      args.context_length = context.shape[2];
    }
    if (fields.contains("mask")) args.mask = views.tensor(fields["mask"]);
    params.attach(args);
    if (fields.contains("contributions"))
      args.contributions = const_cast<float*>(views.data<float>(fields["contributions"]));
    if (fields.contains("statistics"))
      args.statistics =
          &(statistics = statistics_of(nb::cast<nb::dict>(fields["statistics"]), views));
  }

  void run(const Layer& layer, int32_t threads) {
    args.threads = threads;
    const nb::gil_scoped_release unlocked;
    with_workspace(layer.workspace_size(args),
                   [&](void* workspace, size_t size) { layer.run(args, workspace, size); });
  }

  Views views;
  runtime::ParamBlock params;
  StatisticsArgs statistics;
  LayerArgs args;
};

void run_layer_on_gpu(const BoundLayer& bound, const nb::dict& fields, Cache* cache,
                      const Stream& stream, const nb::callable& allocate) {
  LayerCall call(bound.library, fields);
  call.args.cache = cache ? cache->get() : nullptr;
  enter(stream);
  call.args.stream = handle_of(stream);
  const size_t size = bound.layer.workspace_size(call.args);
  bound.layer.run(call.args, call.views.tensor(allocate(size)).data, size);
}

void run_layer(const BoundLayer& bound, const nb::dict& fields, Cache* cache, int32_t threads) {
  LayerCall call(bound.library, fields);
  call.args.cache = cache ? cache->get() : nullptr;
  call.run(bound.layer, threads);
}

void run_layer_paged(const BoundLayer& bound, const nb::dict& fields, PagedCache& cache,
                     const std::vector<attnc_sequence>& sequences, int32_t threads) {
  LayerCall call(bound.library, fields);
  call.args.paged_cache = cache.get();
  call.args.sequences = sequences.data();
  call.run(bound.layer, threads);
}

void read_layer_weights(const BoundLayer& bound, const nb::dict& outputs) {
  Views views;
  UnpackedWeights weights;
  for (const runtime::MatrixField& field : runtime::kMatrixFields) {
    if (outputs.contains(field.name)) weights.*field.unpacked = views.tensor(outputs[field.name]);
  }
  const nb::gil_scoped_release unlocked;
  bound.layer.read_weights(weights);
}

Cache make_cache(const BoundLayer& bound, int64_t batch, int64_t capacity, attnc_dtype type,
                 const std::optional<Stream>& stream) {
  if (stream) enter(*stream);
  return {bound.layer, batch, capacity, type};
}

nb::bytes save_cache(const Cache& cache) {
  const size_t size = cache.saved_size();
  PyObject* const fresh = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size));
  if (!fresh) throw nb::python_error();
  auto bytes = nb::steal<nb::bytes>(fresh);
  cache.save(PyBytes_AsString(fresh), size);
  return bytes;
}

Cache load_cache(const Library& library, const nb::bytes& saved) {
  return {saved.data(), saved.size(), options_for(library, 0, false)};
}

nb::tuple plan_pruning(const std::vector<int32_t>& stored, const std::vector<int32_t>& removed,
                       int64_t heads, int64_t kv_heads, int64_t head_dim) {
  runtime::Pruning plan;
  check(runtime::guarded(
      [&] { plan = runtime::plan_pruning(stored, removed, heads, kv_heads, head_dim); }));
  return nb::make_tuple(plan.kept_heads, plan.qkv_rows, plan.proj_columns);
}

}  // namespace

void bind_layer(nb::module_& module, nb::class_<Library>& library_class) {
  const nb::arg plain;
  const auto optional = nb::arg().none();
  library_class.def("layer", make_layer, plain, plain, optional).def("load_cache", load_cache);
  module.def("plan_pruning", plan_pruning);
  bind_checkpoints(module);
  nb::class_<Cache>(module, "Cache")
      .def("length", &Cache::length)
      .def("reorder", &Cache::reorder)
      .def("save", save_cache)
      .def("truncate", &Cache::truncate);
  nb::class_<BoundLayer>(module, "Layer")
      .def("describe", [](const BoundLayer& bound) { return bound.layer.describe(); })
      .def("cache", make_cache, plain, plain, plain, optional)
      .def("read_weights", read_layer_weights)
      .def("run", run_layer, plain, optional, plain)
      .def("run_paged", run_layer_paged)
      .def("run_on_gpu", run_layer_on_gpu, plain, optional, plain, plain);
}

}  // namespace attnc::python
