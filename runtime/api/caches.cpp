// The C entry points of quantising and of the paged cache.
#include "runtime/api/caches.h"

#include "runtime/base/structs.h"
#include "runtime/call/target.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

namespace {

template <class Handle>
auto& pool_of(Handle* cache) {
  return non_null(cache, "cache").cache.pool();
}

}  // namespace

attnc_status attnc_quantize(const attnc_quantize_args* args, const attnc_options* options) {
  return guarded([&] {
    refuse_cuda(options, "attnc_quantize");
    quantize(Backend(options), checked_struct(args, "args"));
  });
}

attnc_status attnc_paged_cache_create(const attnc_paged_cache_config* config,
                                      const attnc_options* options, attnc_paged_cache** cache) {
  return guarded([&] {
    attnc_paged_cache*& result = non_null(cache, "cache");
    refuse_cuda(options, "a paged cache");
    result = new attnc_paged_cache{{Backend(options), checked_struct(config, "config")}};
  });
}

void attnc_paged_cache_destroy(attnc_paged_cache* cache) { delete cache; }

attnc_status attnc_paged_cache_free_pages(const attnc_paged_cache* cache, int64_t* pages) {
  return guarded([&] { non_null(pages, "pages") = pool_of(cache).free_pages(); });
}

attnc_status attnc_paged_cache_attention(attnc_paged_cache* cache, const attnc_sequence* sequences,
                                         int64_t count, const attnc_attention_args* args,
                                         const attnc_options* options) {
  return guarded([&] {
    refuse_cuda(options, "a paged cache");
    non_null(cache, "cache")
        .cache.attention(Backend(options), checked_sequences(sequences, count),
                         checked_struct(args, "args"));
  });
}

attnc_status attnc_sequence_create(attnc_paged_cache* cache, attnc_sequence* sequence) {
  return guarded([&] {
    attnc_sequence& result = non_null(sequence, "sequence");
    result = pool_of(cache).create();
  });
}

attnc_status attnc_sequence_fork(attnc_paged_cache* cache, attnc_sequence parent,
                                 attnc_sequence* fork) {
  return guarded([&] {
    attnc_sequence& result = non_null(fork, "fork");
    result = pool_of(cache).fork(parent);
  });
}

attnc_status attnc_sequence_append(attnc_paged_cache* cache, attnc_sequence sequence,
                                   const attnc_tensor* k, const attnc_tensor* v) {
  return guarded([&] {
    non_null(cache, "cache").cache.append(sequence, non_null(k, "k"), v ? *v : attnc_tensor{});
  });
}

attnc_status attnc_sequence_truncate(attnc_paged_cache* cache, attnc_sequence sequence,
                                     int64_t length) {
  return guarded([&] { pool_of(cache).truncate(sequence, length); });
}

attnc_status attnc_sequence_length(const attnc_paged_cache* cache, attnc_sequence sequence,
                                   int64_t* length) {
  return guarded([&] { non_null(length, "length") = pool_of(cache).find(sequence).length; });
}

attnc_status attnc_sequence_release(attnc_paged_cache* cache, attnc_sequence sequence) {
  return guarded([&] { pool_of(cache).release(sequence); });
}
