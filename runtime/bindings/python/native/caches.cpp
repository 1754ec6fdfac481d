// Quantising, and the paged cache.
#include "runtime/bindings/python/native/options.h"

namespace attnc::python {
namespace {

void quantize_into(nb::handle x, nb::handle out, nb::handle scales, attnc_dtype type,
                   const nb::dict& options) {
  Reader reader;
  Threaded<QuantizeArgs> args;
  read_options(reader, options, args);
  args.x = reader.result(x);
  args.out = reader.result(out);
  if (scales.is_none()) {
    args.out = as_blocks(args.out, type);
  } else {
    args.scales = reader.result(scales);
  }
  const Options where = reader.options({}, x, args.threads);
  const nb::gil_scoped_release unlocked;
  quantize(args, where);
}

PagedCache make_paged_cache(const Library& library, const nb::dict& fields,
                            const nb::dict& options) {
  Reader reader;
  PagedCacheConfig config;
  read_options(reader, options, config);
  config.pages = nb::cast<int64_t>(fields["pages"]);
  config.page_size = nb::cast<int64_t>(fields["page_size"]);
  config.value_dim = nb::cast<int64_t>(fields["value_dim"]);
  config.dtype = nb::cast<attnc_dtype>(fields["dtype"]);
  config.latent = nb::cast<bool>(fields["latent"]) ? 1 : 0;
  // A copy is bound by memory, and a second pool's threads would spin beside PyTorch's.
  return PagedCache(config, options_for(library, 1, false));
}

void append_to(PagedCache& cache, attnc_sequence sequence, nb::handle k, nb::handle v) {
  Views views;
  const attnc_tensor keys = views.tensor(k);
  const attnc_tensor values = v.is_none() ? attnc_tensor{} : views.tensor(v);
  const nb::gil_scoped_release unlocked;
  cache.append(sequence, keys, values);
}

}  // namespace

void bind_caches(nb::module_& module, nb::class_<Library>& library_class) {
  const nb::arg plain;
  const auto optional = nb::arg().none();
  module.def("quantize", quantize_into, plain, plain, optional, plain, plain);
  nb::class_<PagedCache>(module, "PagedCache")
      .def("append", append_to, plain, plain, optional)
      .def("create", &PagedCache::create)
      .def("fork", &PagedCache::fork)
      .def("free_pages", &PagedCache::free_pages)
      .def("length", &PagedCache::length)
      .def("release", &PagedCache::release)
      .def("truncate", &PagedCache::truncate);
  library_class.def("paged_cache", make_paged_cache);
}

}  // namespace attnc::python
