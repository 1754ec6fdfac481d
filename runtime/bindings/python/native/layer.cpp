// The layer, its cache, and models.
#include <fmt/ranges.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "runtime/bindings/python/native/layer_config.h"
#include "runtime/bindings/python/native/options.h"
#include "runtime/call/layer/pruning.h"
#include "runtime/call/layer/roles.h"

namespace attnc::python {
namespace {

struct BoundLayer {
  Library library;
  Layer layer;
  int64_t heads, d_model;
  int64_t context_width;  ///< 0 unless it is a cross layer.
};

BoundLayer make_layer(const Library& library, const nb::dict& fields, bool in_torch,
                      const std::optional<Stream>& stream) {
  const LayerFields given(fields);
  const LayerConfig& c = given.config;
  const char* const arithmetic = text_or_null(fields["arithmetic"]);
  const nb::gil_scoped_release unlocked;
  const Options options =
      stream ? options_for(library, *stream) : options_for(library, 0, in_torch, arithmetic);
  return {library, Layer(c, options), c.heads, c.proj_weight.rows,
          c.cross ? c.k_weight.columns : 0};
}

void read_context(const BoundLayer& bound, LayerCall& args) {
  const attnc_tensor& context = args.context_tokens;
  require(bound.context_width > 0, "a context is given, but this is not a cross layer");
  require<nb::type_error>(context.dtype == args.dtype,
                          "context has type {}; it must be {}, as x is",
                          runtime::type_name(context.dtype), runtime::type_name(args.dtype));
  require(context.shape[1] == args.batch && context.shape[3] == bound.context_width,
          "context has shape {}; it must be [{}, length, {}]", std::span(context.shape).last(3),
          args.batch, bound.context_width);
  args.context = context.data;
  args.context_length = context.shape[2];
}

/// Returns the output. If `inspect` is "contributions" or "statistics", it returns those instead.
nb::object run_layer(const BoundLayer& bound, nb::handle gpu, nb::handle x, const nb::dict& options,
                     const nb::dict& params, std::string_view inspect, nb::handle keys,
                     nb::handle cache,
                     const std::optional<std::vector<attnc_sequence>>& sequences) {
  Reader reader(gpu);
  LayerCall args;
  const attnc_tensor& tokens = args.tokens = reader.tokens(x, "x");
  const nb::object shape = x.attr("shape");
  args.x = static_cast<const float*>(tokens.data);
  args.dtype = tokens.dtype;
  args.batch = tokens.shape[1];
  args.length = tokens.shape[2];
  read_options(reader, options, args);
  reader.attach_params(bound.library, params, args);
  const auto extents = std::span(tokens.shape).last(nb::len(shape));
  require(extents.back() == bound.d_model, "x has shape {}, but d_model is {}", extents,
          bound.d_model);
  require(!args.starts || extents.size() == 2, "x has shape {}; it must have 2 dimensions",
          extents);
  if (runtime::is_present(args.context_tokens)) read_context(bound, args);
  if (sequences) {
    require(std::ssize(*sequences) == args.batch, "{} sequences are listed, but x has {}",
            sequences->size(), args.batch);
    args.paged_cache = nb::cast<PagedCache&>(cache).get();
    args.sequences = sequences->data();
  } else if (!cache.is_none()) {
    args.cache = nb::cast<Cache&>(cache).get();
  }
  args.threads = runtime::i32(threads_beside(x, args.threads));
  args.stream = reader.stream_handle();
  if (reader.stream()) enter(*reader.stream());

  const nb::object y = package::empty(x, shape);
  args.y = static_cast<float*>(reader.result(y).data);
  nb::object result = y;
  StatisticsArgs statistics;
  if (inspect == "contributions") {
    result = package::empty_contributions(x, bound.heads);
    args.contributions = static_cast<float*>(reader.result(result).data);
  } else if (inspect == "statistics") {
    const std::array rows = {tokens.shape[1], bound.heads, args.length};
    result = reader.new_statistics(x, rows, keys, statistics);
    args.statistics = &statistics;
  }
  reader.with_workspace(bound.layer.workspace_size(args),
                        [&](void* at, size_t size) { bound.layer.run(args, at, size); });
  return result;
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

void read_cache(const Cache& cache, nb::handle k, nb::handle v) {
  Views views;
  cache.read(views.tensor(k), views.tensor(v));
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
  module.attr("layer_options") = options_of<LayerCall>();
  module.def("plan_pruning", plan_pruning);
  bind_checkpoints(module);
  nb::class_<Cache>(module, "Cache")
      .def("length", &Cache::length)
      .def("read", read_cache)
      .def("reorder", &Cache::reorder)
      .def("save", save_cache)
      .def("select", [](const Cache& cache, const std::vector<int32_t>& sources,
                        int64_t capacity) { return Cache(cache, sources, capacity); })
      .def("truncate", &Cache::truncate);
  nb::class_<BoundLayer>(module, "Layer")
      .def("describe", [](const BoundLayer& bound) { return bound.layer.describe(); })
      .def("cache", make_cache, plain, plain, plain, optional)
      .def("read_weights", read_layer_weights)
      .def("run", run_layer, optional, optional, plain, plain, plain, optional, optional, optional);
}

}  // namespace attnc::python
