// The C entry points of the layer and its cache.
#include <attnc/attnc.h>

#include <string>
#include <variant>

#include "runtime/api/caches.h"
#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/call/target.h"
#include "runtime/cpu/layer/layer.h"
#include "runtime/cuda/layer/layer.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

struct attnc_layer {
  std::variant<Layer, cuda::Layer> layer;
  std::string description = std::visit([](const auto& l) { return l.describe(); }, layer);
};

struct attnc_cache {
  const Cache& to_save() const {
    if (const Cache* const on_cpu = std::get_if<Cache>(&cache)) return *on_cpu;
    unsupported("reading, saving or copying a cache is not offered on CUDA; use a CPU target");
  }

  std::variant<Cache, cuda::Cache> cache;
};

namespace {

template <class Kind>
Kind& on_the_same_side(attnc_cache& handle) {
  Kind* const cache = std::get_if<Kind>(&handle.cache);
  require(cache != nullptr, "only one of the layer and its cache is on CUDA");
  return *cache;
}

const cuda::Cache* cache_of(const cuda::Layer& layer, const attnc_layer_args& args) {
  if (!args.cache) return nullptr;
  const cuda::Cache& cache = on_the_same_side<cuda::Cache>(*args.cache);
  layer.check(cache);
  return &cache;
}

/// Returns the call's cache of either kind, once it has been checked against the layer.
GrowingCache* cache_of(const Layer& layer, const attnc_layer_args& args) {
  require(!(args.cache && args.paged_cache), "cache and paged_cache are both given");
  require(args.paged_cache || !args.sequences, "sequences is given, but paged_cache is null");
  const auto checked = [&](auto& cache) {
    layer.check(cache);
    return static_cast<GrowingCache*>(&cache);
  };
  if (args.cache) return checked(on_the_same_side<Cache>(*args.cache));
  return args.paged_cache ? checked(args.paged_cache->cache) : nullptr;
}

}  // namespace

attnc_status attnc_layer_create(const attnc_layer_config* config, const attnc_options* options,
                                attnc_layer** layer) {
  return guarded([&] {
    attnc_layer*& result = non_null(layer, "layer");
    const attnc_layer_config given = checked_struct(config, "config");
    result = wants_cuda(options)
                 ? new attnc_layer{cuda::Layer(cuda::Device(checked_options(options)), given)}
                 : new attnc_layer{Layer(Backend(options), given)};
  });
}

void attnc_layer_destroy(attnc_layer* layer) { delete layer; }

const char* attnc_layer_describe(const attnc_layer* layer) {
  return layer ? layer->description.c_str() : "";
}

attnc_status attnc_layer_read_weights(const attnc_layer* layer,
                                      const attnc_unpacked_weights* weights) {
  return guarded([&] {
    const Layer* const on_cpu = std::get_if<Layer>(&non_null(layer, "layer").layer);
    if (!on_cpu) unsupported("a layer on CUDA keeps no copy of its weights; read your own");
    on_cpu->read_weights(checked_struct(weights, "weights"));
  });
}

attnc_status attnc_layer_workspace_size(const attnc_layer* layer, const attnc_layer_args* largest,
                                        size_t* size) {
  return guarded([&] {
    const attnc_layer_args args = checked_struct(largest, "args");
    const size_t needed =
        std::visit([&](const auto& l) { return l.workspace_size(args, cache_of(l, args)); },
                   non_null(layer, "layer").layer);
    non_null(size, "size") = needed;
  });
}

attnc_status attnc_layer_run(const attnc_layer* layer, const attnc_layer_args* given,
                             void* workspace, size_t workspace_size) {
  return guarded([&] {
    const attnc_layer_args args = checked_struct(given, "args");
    const auto& either = non_null(layer, "layer").layer;
    if (args.paged_cache)
      args.paged_cache->cache.select(checked_sequences(args.sequences, args.batch));
    std::visit([&](const auto& l) { l.run(args, cache_of(l, args), workspace, workspace_size); },
               either);
  });
}

attnc_status attnc_cache_create(const attnc_layer* layer, int64_t batch, int64_t capacity,
                                attnc_dtype dtype, attnc_cache** cache) {
  return guarded([&] {
    attnc_cache*& result = non_null(cache, "cache");
    result = std::visit(
        [&](const auto& l) { return new attnc_cache{l.make_cache(batch, capacity, dtype)}; },
        non_null(layer, "layer").layer);
  });
}

void attnc_cache_destroy(attnc_cache* cache) { delete cache; }

attnc_status attnc_cache_length(const attnc_cache* cache, int64_t sequence, int64_t* length) {
  return guarded([&] {
    non_null(length, "length") = std::visit([&](const auto& c) { return c.length(sequence); },
                                            non_null(cache, "cache").cache);
  });
}

attnc_status attnc_cache_truncate(attnc_cache* cache, int64_t sequence, int64_t length) {
  return guarded([&] {
    std::visit([&](auto& c) { c.truncate(sequence, length); }, non_null(cache, "cache").cache);
  });
}

attnc_status attnc_cache_reorder(attnc_cache* cache, const int32_t* sources, int64_t count) {
  return guarded([&] {
    require(count == 0 || (count > 0 && sources), "sources is null, or has a negative count");
    std::visit([&](auto& c) { c.reorder({sources, static_cast<size_t>(count)}); },
               non_null(cache, "cache").cache);
  });
}

attnc_status attnc_cache_select(const attnc_cache* cache, const int32_t* sources, int64_t count,
                                int64_t capacity, attnc_cache** selected) {
  return guarded([&] {
    attnc_cache*& result = non_null(selected, "selected");
    require(count == 0 || (count > 0 && sources), "sources is null, or has a negative count");
    result = new attnc_cache{
        non_null(cache, "cache").to_save().select({sources, static_cast<size_t>(count)}, capacity)};
  });
}

attnc_status attnc_cache_read(const attnc_cache* cache, const attnc_tensor* k,
                              const attnc_tensor* v) {
  return guarded(
      [&] { non_null(cache, "cache").to_save().read(non_null(k, "k"), non_null(v, "v")); });
}

attnc_status attnc_cache_saved_size(const attnc_cache* cache, size_t* size) {
  return guarded([&] { non_null(size, "size") = non_null(cache, "cache").to_save().saved_size(); });
}

attnc_status attnc_cache_save(const attnc_cache* cache, void* bytes, size_t size) {
  return guarded([&] {
    non_null(cache, "cache")
        .to_save()
        .save({&non_null(static_cast<std::byte*>(bytes), "bytes"), size});
  });
}

attnc_status attnc_cache_load(const void* bytes, size_t size, const attnc_options* options,
                              attnc_cache** cache) {
  return guarded([&] {
    attnc_cache*& result = non_null(cache, "cache");
    refuse_cuda(options, "loading a cache");
    const std::byte* const first = &non_null(static_cast<const std::byte*>(bytes), "bytes");
    result = new attnc_cache{Cache::load(Backend(options), {first, size})};
  });
}
