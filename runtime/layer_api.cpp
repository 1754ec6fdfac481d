// The C entry points of the layer and its cache.
#include <attnc/attnc.h>

#include <string>

#include "runtime/error.h"
#include "runtime/layer.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

struct attnc_layer {
  Layer layer;
  std::string description = layer.describe();
};

struct attnc_cache {
  Cache cache;
};

namespace {
Cache* cache_of(const attnc_layer_args& args) { return args.cache ? &args.cache->cache : nullptr; }
}  // namespace

attnc_status attnc_layer_create(const attnc_layer_config* config, const attnc_options* options,
                                attnc_layer** layer) {
  return guarded([&] {
    attnc_layer*& result = non_null(layer, "layer");
    result = new attnc_layer{Layer(Backend(options), checked_struct(config, "config"))};
  });
}

void attnc_layer_destroy(attnc_layer* layer) { delete layer; }

const char* attnc_layer_describe(const attnc_layer* layer) {
  return layer ? layer->description.c_str() : "";
}

attnc_status attnc_layer_workspace_size(const attnc_layer* layer, const attnc_layer_args* largest,
                                        size_t* size) {
  return guarded([&] {
    const attnc_layer_args& args = checked_struct(largest, "args");
    non_null(size, "size") = non_null(layer, "layer").layer.workspace_size(args, cache_of(args));
  });
}

attnc_status attnc_layer_run(const attnc_layer* layer, const attnc_layer_args* given,
                             void* workspace, size_t workspace_size) {
  return guarded([&] {
    const attnc_layer_args& args = checked_struct(given, "args");
    non_null(layer, "layer").layer.run(args, cache_of(args), workspace, workspace_size);
  });
}

attnc_status attnc_cache_create(const attnc_layer* layer, int64_t batch, int64_t capacity,
                                attnc_dtype dtype, attnc_cache** cache) {
  return guarded([&] {
    attnc_cache*& result = non_null(cache, "cache");
    result = new attnc_cache{non_null(layer, "layer").layer.make_cache(batch, capacity, dtype)};
  });
}

void attnc_cache_destroy(attnc_cache* cache) { delete cache; }

attnc_status attnc_cache_length(const attnc_cache* cache, int64_t sequence, int64_t* length) {
  return guarded(
      [&] { non_null(length, "length") = non_null(cache, "cache").cache.length(sequence); });
}

attnc_status attnc_cache_truncate(attnc_cache* cache, int64_t sequence, int64_t length) {
  return guarded([&] { non_null(cache, "cache").cache.truncate(sequence, length); });
}
