/* attnc's C API. docs/attention.md says what is computed, and docs/linking.md how to call it.
 *
 * Every call that can fail returns a status and leaves a message for attnc_last_error(). Nothing
 * is written after a failed check, and the library never prints, aborts or exits.
 *
 * A struct that begins with `struct_size` may gain fields at its end. Start it with its _INIT
 * macro, which zeroes it: a zero field is an unused option. Nothing keeps a pointer to such a
 * struct or to its tensors after the call returns. */
#ifndef ATTNC_ATTNC_H
#define ATTNC_ATTNC_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C99. */
#include <stddef.h>
#include <stdint.h>

#define ATTNC_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#define ATTNC_INIT_(type) {sizeof(type)}
#else
#define ATTNC_INIT_(type) {.struct_size = sizeof(type)}
#endif

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef int32_t attnc_status;
enum {
  ATTNC_OK = 0,
  ATTNC_INVALID_ARGUMENT = 1, /* The call breaks a rule. */
  ATTNC_UNSUPPORTED = 2, /* The call is valid, but this library or device has no kernel for it. */
  ATTNC_OUT_OF_MEMORY = 3,
  ATTNC_INTERNAL_ERROR = 4,
  ATTNC_DEVICE_ERROR = 5, /* The CUDA driver refused a call. */
  ATTNC_INTERRUPTED = 6   /* The options' `interrupt` stopped the call. */
};

/* Why this thread's last failed call failed. Valid until its next failed call. */
ATTNC_API const char* attnc_last_error(void);

/* The runtime's version, such as "0.3.0". */
ATTNC_API const char* attnc_version(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef int32_t attnc_dtype;
enum {
  ATTNC_NONE = 0,
  ATTNC_F32 = 1,
  ATTNC_F16 = 2,
  ATTNC_BF16 = 3,
  ATTNC_I8 = 4,
  ATTNC_BOOL = 5,
  /* ggml's blocks of 32 components, which take 34 and 18 bytes. A tensor's last extent counts
   * components, and its strides count bytes. */
  ATTNC_Q8_0 = 6,
  ATTNC_Q4_0 = 7
};

/* A view of [batch, heads, length, dim]. Strides count elements; the last must be 1, and the others
 * may be negative or 0. A zeroed tensor is an absent one. */
typedef struct attnc_tensor {
  void* data;
  attnc_dtype dtype;
  int64_t shape[4];
  int64_t strides[4];
} attnc_tensor;

/* Views of dense memory stored as [batch, heads, length, dim] or [batch, length, heads, dim]. */
ATTNC_API attnc_tensor attnc_bhsd(const void* data, attnc_dtype dtype, int64_t batch, int64_t heads,
                                  int64_t length, int64_t dim);
ATTNC_API attnc_tensor attnc_bshd(const void* data, attnc_dtype dtype, int64_t batch,
                                  int64_t length, int64_t heads, int64_t dim);

/* Dense array params of a spec. "i32[]" uses shape[0], and "i32[][]" both. */
typedef struct attnc_i32_array {
  const int32_t* data;
  int32_t shape[2];
} attnc_i32_array;
typedef struct attnc_f32_array {
  const float* data;
  int32_t shape[2];
} attnc_f32_array;

/* Likewise, with three or four dimensions. */
typedef struct attnc_i32_array4 {
  const int32_t* data;
  int32_t shape[4];
} attnc_i32_array4;
typedef struct attnc_f32_array4 {
  const float* data;
  int32_t shape[4];
} attnc_f32_array4;

/* ---- Kernels and threads --------------------------------------------------------------------- */

/* The kernels generated from one spec. Its header declares `<name>_library`. */
typedef struct attnc_library attnc_library;

/* A caller's threads. `parallel_for` must call `task(data, i)` for each i in [0, count), on any
 * threads and in any order, and return when all have returned. A task waits only for tasks that
 * have already begun, so the executor may also run them one after another. */
typedef struct attnc_executor {
  void (*parallel_for)(void* context, int32_t count, void (*task)(void* data, int32_t i),
                       void* data);
  void* context;
} attnc_executor;

/* Lets a caller stop a long call on the CPU. The threads of the call ask `should_stop` before each
 * task, perhaps several at once. Once it has returned non-zero, no further task starts, and the
 * call returns ATTNC_INTERRUPTED. Its outputs are then partly written, and its cache is as it was.
 * A call that overwrites what its cache holds does not ask, and runs to its end. */
typedef struct attnc_interrupt {
  int32_t (*should_stop)(void* context);
  void* context;
} attnc_interrupt;

/* Null options mean all defaults. The library and the callbacks' contexts must outlive any plan or
 * layer that is created with them.
 *
 * The target "cuda" (or "sm_80", "sm_90" or "sm_90a") runs in the calling thread's current CUDA
 * context. Tensors, lists, array params, weights and the workspace are then all device memory, and
 * a run only enqueues on its `stream`. docs/cuda.md has the rest. */
typedef struct attnc_options {
  size_t struct_size;
  const attnc_library* library; /* Null: the stock library. */
  const char* target;           /* Such as "avx2". Null: $ATTNC_TARGET, or the best for this CPU. */
  attnc_executor executor;      /* Zero: attnc's own pool. */
  int64_t threads;              /* At most 1024. 0: attnc_default_threads(). */
  attnc_interrupt interrupt;    /* Zero: calls run to their end. */

  /* What the CPU may compute products in: "f32", "bf16", "i16" or "i8". A more exact one runs where
   * there is no faster kernel. Null: "bf16" if q, k and v are all bf16 and this CPU is faster that
   * way, and otherwise "f32". A backward pass must be given what its forward pass was. */
  const char* arithmetic;
} attnc_options;
#define ATTNC_OPTIONS_INIT ATTNC_INIT_(attnc_options)

/* The number of cores that the affinity mask and the cgroup's quota allow. */
ATTNC_API int32_t attnc_default_threads(void);

/* ---- Attention ------------------------------------------------------------------------------- */

typedef struct attnc_attention_args {
  size_t struct_size;

  attnc_tensor q;   /* [batch, heads, q_length, dim]: f32, f16 or bf16 */
  attnc_tensor k;   /* [batch, kv_heads, kv_length, dim]: any of those, i8, q8_0 or q4_0 */
  attnc_tensor v;   /* [batch, kv_heads, kv_length, value_dim]: likewise. CUDA needs k's type. */
  attnc_tensor out; /* [batch, heads, q_length, value_dim], of q's type; overlaps no input */
  attnc_tensor lse; /* Optional output, f32 [batch, heads, q_length, 1]: the log-sum-exp. */

  int32_t causal;
  int32_t has_scale; /* 0: the scale is 1 / sqrt(dim). */
  float scale;
  float softcap; /* At most 1e30. 0: none. */

  /* A query at position p sees keys p - window_left to p + window_right. -1: no bound. */
  int32_t has_window;
  /* Query row i is at position offset + i. By default the last query lines up with the last key. */
  int32_t has_q_offset;
  int64_t window_left, window_right;
  int64_t q_offset;
  const int32_t* q_offsets;  /* [batch]: instead of q_offset. */
  const int32_t* kv_lengths; /* [batch]: keys past these are never read. */

  /* A boolean mask (true: visible) or an additive one. It broadcasts to
   * [batch, heads, q_length, kv_length]. Its last stride may also be 0. */
  attnc_tensor mask;
  const float* alibi_slopes; /* [heads] */
  const float* sinks;        /* [heads] */

  /* The params struct that the library's header declares. Null: the spec's defaults. */
  const void* params;
  size_t params_size;

  /* Ragged batches. With q_starts, q, out and lse have a batch of 1, and sequence b has their rows
   * q_starts[b] to q_starts[b + 1] - 1. kv_starts does the same for k and v. */
  int64_t sequences;        /* The batch, if q_starts is given. */
  const int32_t* q_starts;  /* [batch + 1] */
  const int32_t* kv_starts; /* [batch + 1] */

  /* Paged caches. k and v are [pages, kv_heads, page_size, dim], with a power of two as the page
   * size, and key j of sequence b is in page page_table[b * pages_per_sequence + j / page_size].
   * kv_lengths is required, and entries past it are never read. Nor, on the CPU, are those of pages
   * that end 16 or more keys before the window of a sequence's first query. */
  const int32_t* page_table;
  int64_t pages_per_sequence;

  /* An i8 cache needs these f32 scales, shaped like k but with a last extent of 1. A key or a value
   * is its stored row times its scale. */
  attnc_tensor k_scales, v_scales;

  void* stream; /* On CUDA: a CUstream or cudaStream_t. Null: the default stream. */

  /* The chance, from 0 to 1, that a weight becomes 0. The rest are divided by 1 - dropout. The
   * choice depends only on the seed, the sequence, the head, and the query's and key's positions.
   * A CUDA graph would repeat the seed, so a capture is ATTNC_UNSUPPORTED. */
  double dropout;
  uint64_t dropout_seed;

  /* Chosen keys, dense [q.shape[0], index_heads, q.shape[2], index_count]. A query sees only the
   * keys in its list, in which -1 is no key and none may be repeated. index_heads is 1 or kv_heads.
   * Only the forward pass on the CPU takes them, and without dropout. */
  const int32_t* indices;
  int64_t index_heads, index_count;

  /* [heads], each above 0 and at most 1. A head's additive mask is multiplied by its slope, so one
   * mask of distances gives ALiBi for keys in any order. Only the CPU takes them, without d_mask.
   */
  const float* mask_slopes;

  /* From 0 to 1. Decode on the CPU may leave values unread, whose weights sum to at most this share
   * of each row's total. Those weights still count in the total, and in the log-sum-exp. */
  float tolerance;
} attnc_attention_args;
#define ATTNC_ATTENTION_ARGS_INIT ATTNC_INIT_(attnc_attention_args)
#define ATTNC_SET_PARAMS(args, pointer) \
  ((args)->params = (pointer), (args)->params_size = sizeof(*(pointer)))

/* Plans, allocates a workspace, and runs. */
ATTNC_API attnc_status attnc_attention(const attnc_attention_args* args,
                                       const attnc_options* options);

/* A plan holds the choice of kernels and threads. It is immutable, so threads may share one if each
 * has its own workspace. */
typedef struct attnc_plan attnc_plan;

/* Takes the types, heads and dimensions of `largest`, and its batch, lengths and index_count as
 * upper limits. Nothing that `largest` points to is read, so its tensors' data may be null. */
ATTNC_API attnc_status attnc_plan_create(const attnc_attention_args* largest,
                                         const attnc_options* options, attnc_plan** plan);
ATTNC_API void attnc_plan_destroy(attnc_plan* plan);

ATTNC_API size_t attnc_plan_workspace_size(const attnc_plan* plan);

/* One line that names the kernels chosen. It lives as long as the plan. */
ATTNC_API const char* attnc_plan_describe(const attnc_plan* plan);

/* Does not allocate, but attnc's own pool starts its threads when it first needs them. The
 * workspace needs no alignment and no initial contents. */
ATTNC_API attnc_status attnc_plan_run(const attnc_plan* plan, const attnc_attention_args* args,
                                      void* workspace, size_t workspace_size);

/* Where the gradient of one of a spec's real params goes: a float for each of its elements. */
typedef struct attnc_param_gradient {
  const char* name;
  float* data;
} attnc_param_gradient;

/* Gradients of a loss. d_x has the shape and type of x. Each output is optional, is overwritten
 * completely, and must overlap no other argument. */
typedef struct attnc_gradient_args {
  size_t struct_size;
  attnc_tensor d_out; /* Input. */
  attnc_tensor d_lse; /* Optional input, for a loss that uses the log-sum-exp. */
  attnc_tensor d_q, d_k, d_v;
  attnc_tensor d_mask;                  /* Only an additive mask has one. It is always f32. */
  float* d_sinks;                       /* [heads] */
  const attnc_param_gradient* d_params; /* [d_param_count] */
  int64_t d_param_count;
} attnc_gradient_args;
#define ATTNC_GRADIENT_ARGS_INIT ATTNC_INIT_(attnc_gradient_args)

/* Pass the forward call's `args`. Its `out` and `lse` are both required, and are only read. The
 * backward pass needs a library with a backward pass, and keys that are neither paged
 * nor quantised. */
ATTNC_API attnc_status attnc_attention_backward(const attnc_attention_args* args,
                                                const attnc_gradient_args* gradients,
                                                const attnc_options* options);

/* The backward pass on a plan needs a larger workspace than the forward one, and does not allocate.
 * The size is enough for any call that is no larger than this one. Of what the arguments point to,
 * this reads only the params struct and the names of d_params. */
ATTNC_API attnc_status attnc_plan_gradients_workspace_size(const attnc_plan* plan,
                                                           const attnc_attention_args* args,
                                                           const attnc_gradient_args* gradients,
                                                           size_t* size);
ATTNC_API attnc_status attnc_plan_run_backward(const attnc_plan* plan,
                                               const attnc_attention_args* args,
                                               const attnc_gradient_args* gradients,
                                               void* workspace, size_t workspace_size);

/* The softmax weights of chosen heads and query rows, after any dropout. */
typedef struct attnc_weights_args {
  size_t struct_size;
  attnc_tensor weights; /* Output: [batch, head_count, row_count, kv_length], f32 or q's type. */
  const int32_t* heads; /* [head_count]. Null: every head. */
  const int32_t* rows;  /* [row_count]. Null: every row. */
} attnc_weights_args;
#define ATTNC_WEIGHTS_ARGS_INIT ATTNC_INIT_(attnc_weights_args)

/* Ignores v, out and lse of `args`, and takes no q_starts. */
ATTNC_API attnc_status attnc_attention_weights(const attnc_attention_args* args,
                                               const attnc_weights_args* selection,
                                               const attnc_options* options);

/* Statistics of each query's softmax weights p, in linear memory. Each output is optional f32. */
typedef struct attnc_statistics_args {
  size_t struct_size;
  attnc_tensor entropy;     /* [batch, heads, q_length, 1]: the sum of -p log p, in nats. */
  attnc_tensor distance;    /* The same shape: the sum of p |query's position - key's|. */
  attnc_tensor key_weights; /* [batch, heads, q_length, count]: p at each of the query's `keys`. */
  const int32_t* keys;      /* [batch, q_length, count]. A key out of range has weight 0. */
} attnc_statistics_args;
#define ATTNC_STATISTICS_ARGS_INIT ATTNC_INIT_(attnc_statistics_args)

/* Ignores v, out and lse of `args`, and takes no dropout. */
ATTNC_API attnc_status attnc_attention_statistics(const attnc_attention_args* args,
                                                  const attnc_statistics_args* statistics,
                                                  const attnc_options* options);

/* Merges results for the same queries over disjoint sets of keys. Give sinks to only one part. */
typedef struct attnc_merge_args {
  size_t struct_size;
  int64_t parts;
  const attnc_tensor* outs; /* [parts] */
  const attnc_tensor* lses; /* [parts] */
  attnc_tensor out;         /* May be one of outs. */
  attnc_tensor lse;         /* Optional. May be one of lses. */
  void* stream;             /* As for attention. */
} attnc_merge_args;
#define ATTNC_MERGE_ARGS_INIT ATTNC_INIT_(attnc_merge_args)

ATTNC_API attnc_status attnc_merge(const attnc_merge_args* args, const attnc_options* options);

/* ---- Caches ---------------------------------------------------------------------------------- */

typedef struct attnc_quantize_args {
  size_t struct_size;
  attnc_tensor x;      /* f32, f16 or bf16 */
  attnc_tensor out;    /* Shaped like x: q8_0, q4_0 or i8. */
  attnc_tensor scales; /* Only i8 has this output: f32, with a last extent of 1. */
} attnc_quantize_args;
#define ATTNC_QUANTIZE_ARGS_INIT ATTNC_INIT_(attnc_quantize_args)

ATTNC_API attnc_status attnc_quantize(const attnc_quantize_args* args,
                                      const attnc_options* options);

typedef struct attnc_paged_cache_config {
  size_t struct_size;
  int64_t pages;
  int64_t page_size; /* Tokens in a page: a power of two. */
  int64_t kv_heads, head_dim;
  int64_t value_dim; /* 0: head_dim. */
  attnc_dtype dtype; /* f32, f16, bf16, i8, q8_0 or q4_0 */
  int32_t latent;    /* Not 0: a value is the start of its key, and is not stored again. */

  /* Attention takes this window unless it is given one, whose left side must be no wider. Each
   * append first frees the pages that lie wholly before the window of its first token. */
  int32_t has_window;
  int64_t window_left, window_right;
} attnc_paged_cache_config;
#define ATTNC_PAGED_CACHE_CONFIG_INIT ATTNC_INIT_(attnc_paged_cache_config)

/* A pool of pages on the CPU, and the sequences that hold them. One call at a time may use it, and
 * a call that fails changes nothing. */
typedef struct attnc_paged_cache attnc_paged_cache;

/* Names a sequence of one cache. No name is 0, and none is ever used again. */
typedef int64_t attnc_sequence;

/* Appends use the library and the threads of `options`, which must outlive the cache. */
ATTNC_API attnc_status attnc_paged_cache_create(const attnc_paged_cache_config* config,
                                                const attnc_options* options,
                                                attnc_paged_cache** cache);
ATTNC_API void attnc_paged_cache_destroy(attnc_paged_cache* cache);

ATTNC_API attnc_status attnc_paged_cache_free_pages(const attnc_paged_cache* cache, int64_t* pages);

/* Attention in which batch entry b reads sequences[b]. The cache supplies k, v, their scales, the
 * page table and the lengths, so `args` must leave those out. */
ATTNC_API attnc_status attnc_paged_cache_attention(attnc_paged_cache* cache,
                                                   const attnc_sequence* sequences, int64_t count,
                                                   const attnc_attention_args* args,
                                                   const attnc_options* options);

ATTNC_API attnc_status attnc_sequence_create(attnc_paged_cache* cache, attnc_sequence* sequence);

/* The fork shares its parent's pages. A shared page is copied when either would write to it. */
ATTNC_API attnc_status attnc_sequence_fork(attnc_paged_cache* cache, attnc_sequence parent,
                                           attnc_sequence* fork);

/* k and v are [1, kv_heads, tokens, dim] of f32, f16 or bf16. A latent cache takes a null v. */
ATTNC_API attnc_status attnc_sequence_append(attnc_paged_cache* cache, attnc_sequence sequence,
                                             const attnc_tensor* k, const attnc_tensor* v);

/* Unless `length` is 0, fails if the window of the next token would reach a freed page. */
ATTNC_API attnc_status attnc_sequence_truncate(attnc_paged_cache* cache, attnc_sequence sequence,
                                               int64_t length);

ATTNC_API attnc_status attnc_sequence_length(const attnc_paged_cache* cache,
                                             attnc_sequence sequence, int64_t* length);

/* Frees the pages that no other sequence shares. Every later call refuses the name. */
ATTNC_API attnc_status attnc_sequence_release(attnc_paged_cache* cache, attnc_sequence sequence);

/* ---- The layer ------------------------------------------------------------------------------- */

/* A view of f32, f16 or bf16. It may have any strides, so transposed weights need no copy. A zeroed
 * matrix is an absent one. */
typedef struct attnc_matrix {
  const void* data;
  attnc_dtype dtype;
  int64_t rows, columns;
  int64_t row_stride, column_stride;
} attnc_matrix;

/* A view of dense memory stored row by row. */
ATTNC_API attnc_matrix attnc_dense(const void* data, attnc_dtype dtype, int64_t rows,
                                   int64_t columns);

typedef int32_t attnc_rotary;
enum {
  ATTNC_ROTARY_NONE = 0,
  ATTNC_ROTARY_HALVES = 1,     /* Pairs (i, i + rotary_dim / 2), as in Llama and GPT-NeoX. */
  ATTNC_ROTARY_INTERLEAVED = 2 /* Pairs (2i, 2i + 1), as in GPT-J. */
};

typedef int32_t attnc_rope_type;
enum { ATTNC_ROPE_LINEAR = 1, ATTNC_ROPE_LLAMA3 = 2, ATTNC_ROPE_YARN = 3, ATTNC_ROPE_LONGROPE = 4 };

/* Stretches a rotary embedding to longer sequences. The fields have the names and the meanings that
 * they have in a model's config.json. One that the type does not use must be 0. */
typedef struct attnc_rotary_scaling {
  size_t struct_size;
  attnc_rope_type rope_type;
  double factor;
  int64_t original_max_position_embeddings; /* All but linear. */
  double low_freq_factor, high_freq_factor; /* Llama 3 */
  double beta_fast, beta_slow;              /* YaRN. 0: 32, and 1. */
  int32_t no_truncate;                      /* YaRN. Not 0: its ramp may end between two pairs. */
  double attention_factor;                  /* YaRN and LongRoPE. 0: it follows from the factor. */
  const float *short_factor, *long_factor;  /* LongRoPE, [rotary_dim / 2] */
} attnc_rotary_scaling;
#define ATTNC_ROTARY_SCALING_INIT ATTNC_INIT_(attnc_rotary_scaling)

typedef struct attnc_layer_config {
  size_t struct_size;
  int64_t heads;
  int64_t kv_heads; /* 0: heads. */
  int64_t head_dim; /* 0: d_model / heads. */

  /* [(heads + 2 * kv_heads) * head_dim, d_model]: all Q rows, then K, then V, in head order. */
  attnc_matrix qkv_weight;
  attnc_matrix proj_weight; /* [d_model, heads * head_dim] */
  attnc_matrix qkv_bias;    /* Optional, [1, rows of qkv_weight]. */
  attnc_matrix proj_bias;   /* Optional, [1, d_model]. */

  int32_t has_scale; /* 0: the scale is 1 / sqrt(head_dim). */
  float scale;

  attnc_rotary rotary;
  float rotary_base;               /* 0: 10000. */
  int64_t rotary_dim;              /* How many dimensions of a head rotate. 0: all. */
  const float* rotary_frequencies; /* [rotary_dim / 2], radians per position. Replaces the base. */

  /* Optional, [heads]: each head's output is multiplied by its gate. A gate of 0 costs nothing. */
  const float* gates;

  /* A pruned layer lists the heads that remain, in ascending order. The weights then have only
   * those, and the key heads that they read. Every other argument counts and numbers the heads as
   * they were before pruning. */
  const int32_t* kept_heads;
  int64_t kept_count;

  /* In place of qkv_weight and qkv_bias: the same rows, apart. Each bias is optional. The weights
   * must have one type, since they still make one product. */
  attnc_matrix q_weight, k_weight, v_weight;
  attnc_matrix q_bias, k_bias, v_bias;

  int32_t bidirectional; /* Not 0: a call is causal only if it asks to be. */

  /* Not 0: keys and values come from a call's context, whose width is that of k_weight and
   * v_weight. Such a layer has no causality, window, slopes or rotary embedding. */
  int32_t cross;

  /* These are as for attention. */
  int32_t has_window;
  int64_t window_left, window_right;
  float softcap;
  const float *alibi_slopes, *sinks; /* Optional, [heads]. */

  /* Optional, [head_dim]: the gains of an RMS normalisation of each head, before it is rotated. */
  const float *q_norm, *k_norm;
  float norm_epsilon; /* Of every normalisation. 0: 1e-6. */

  const attnc_rotary_scaling* rotary_scaling; /* Optional. */

  /* Optional, shaped like proj_weight transposed. Attention's output is multiplied by the sigmoid
   * of this projection of x. */
  attnc_matrix gate_weight, gate_bias;

  /* Latent attention, as in DeepSeek V3, takes these in place of k_weight and v_weight. head_dim is
   * required, and is own + shared. Only the shared components rotate, and they come last. */
  attnc_matrix kv_down_weight, kv_down_bias; /* [rank + shared, d_model]: what a cache holds */
  const float* kv_down_norm;                 /* Optional, [rank]. */
  attnc_matrix kv_up_weight; /* [heads * (own + value_dim), rank]: each head's key, then value */

  /* Optional with those: [q_rank, d_model] and [q_rank]. q_weight then has q_rank columns. */
  attnc_matrix q_down_weight, q_down_bias;
  const float* q_down_norm;

  /* The rest are for the CPU alone. */
  const float* v_norm; /* Optional, [head_dim]: as k_norm, for the values. */
  /* Not 0: each of q_norm, k_norm and v_norm normalises all of its heads together, as in OLMo 2,
   * and has head_dim gains for each. No head may then be pruned, or have a gate of 0. */
  int32_t norm_across_heads;

  /* Optional, [heads, distance_count], as in T5. The count is odd, and the logit of query i and key
   * j gains column distance_count / 2 + j - i, or else the nearest one. Not for a cross layer. */
  const float* distance_bias;
  int64_t distance_count;

  /* Not 0: the layer has no k_weight or v_weight, as in the last layers of Gemma 4. Each call needs
   * the `cache` that another layer has just appended the same tokens to, and leaves it as it is. */
  int32_t borrows_cache;

  float tolerance; /* As for attention. */
} attnc_layer_config;
#define ATTNC_LAYER_CONFIG_INIT ATTNC_INIT_(attnc_layer_config)

/* A copy of a layer's weights without the `count` heads listed, and a configuration for it. */
typedef struct attnc_pruned attnc_pruned;

ATTNC_API attnc_status attnc_prune(const attnc_layer_config* config, const int32_t* heads,
                                   int64_t count, attnc_pruned** pruned);
ATTNC_API void attnc_pruned_destroy(attnc_pruned* pruned);

/* The configuration lives as long as `pruned`. All but its matrices still point to the
 * caller's arrays. If you copy it, set the copy's struct_size to your own sizeof. */
ATTNC_API const attnc_layer_config* attnc_pruned_config(const attnc_pruned* pruned);

/* A layer is immutable, so threads may share one. On the CPU it owns a packed copy of the weights.
 * On CUDA it reads the caller's weights in place, so they must outlive it. The lists of floats are
 * host memory there too. */
typedef struct attnc_layer attnc_layer;

ATTNC_API attnc_status attnc_layer_create(const attnc_layer_config* config,
                                          const attnc_options* options, attnc_layer** layer);
ATTNC_API void attnc_layer_destroy(attnc_layer* layer);

/* One line that names the kernels chosen. It lives as long as the layer. */
ATTNC_API const char* attnc_layer_describe(const attnc_layer* layer);

/* Optional outputs, each [1, 1, rows, columns] with the extents that the configuration had. */
typedef struct attnc_unpacked_weights {
  size_t struct_size;
  attnc_tensor qkv_weight, proj_weight; /* Each has the type that it was given in. */
  attnc_tensor qkv_bias, proj_bias;     /* Both are f32. An absent bias reads as zeros. */

  /* Likewise. Ask only for those of projections that the configuration had. */
  attnc_tensor q_weight, k_weight, v_weight, gate_weight, q_down_weight, kv_down_weight;
  attnc_tensor q_bias, k_bias, v_bias, gate_bias, q_down_bias, kv_down_bias;
  attnc_tensor kv_up_weight;
} attnc_unpacked_weights;
#define ATTNC_UNPACKED_WEIGHTS_INIT ATTNC_INIT_(attnc_unpacked_weights)

/* Unpacks a CPU layer's weights. With the rest of its configuration, they make a layer that gives
 * the same bits. A layer does not keep what only heads with a gate of 0 use, so that reads as 0. */
ATTNC_API attnc_status attnc_layer_read_weights(const attnc_layer* layer,
                                                const attnc_unpacked_weights* weights);

/* The keys and values that one layer has seen. One call at a time may use it. */
typedef struct attnc_cache attnc_cache;

/* Makes room for `capacity` tokens in each of `batch` sequences, in any type that keys may have. If
 * that is more than the layer's window_left, a sequence may grow without limit: a full cache drops
 * the tokens that have left the window. */
ATTNC_API attnc_status attnc_cache_create(const attnc_layer* layer, int64_t batch, int64_t capacity,
                                          attnc_dtype dtype, attnc_cache** cache);
ATTNC_API void attnc_cache_destroy(attnc_cache* cache);

ATTNC_API attnc_status attnc_cache_length(const attnc_cache* cache, int64_t sequence,
                                          int64_t* length);

/* Forgets all but the first `length` tokens of a sequence. Unless that is 0, it fails if the window
 * of the next token would reach one that has been dropped. */
ATTNC_API attnc_status attnc_cache_truncate(attnc_cache* cache, int64_t sequence, int64_t length);

/* For beam search: sequence b becomes what sources[b] was. `count` must be the cache's batch. */
ATTNC_API attnc_status attnc_cache_reorder(attnc_cache* cache, const int32_t* sources,
                                           int64_t count);

/* Creates a cache of `count` sequences with another capacity, whose sequence b is a copy of
 * sources[b]. The capacity must have room for the tokens that those hold. */
ATTNC_API attnc_status attnc_cache_select(const attnc_cache* cache, const int32_t* sources,
                                          int64_t count, int64_t capacity, attnc_cache** selected);

/* Writes each sequence's last n keys and values to k and v, f32 [batch, kv_heads, n, head_dim],
 * after zeros if it holds fewer. Interleaved rotary pairs read as halves. Not for a latent layer.
 */
ATTNC_API attnc_status attnc_cache_read(const attnc_cache* cache, const attnc_tensor* k,
                                        const attnc_tensor* v);

/* The bytes that saving a cache takes. They grow with its tokens, and not with its capacity. */
ATTNC_API attnc_status attnc_cache_saved_size(const attnc_cache* cache, size_t* size);

/* Writes a cache to `bytes`, which need no alignment. `size` must be at least its saved size. */
ATTNC_API attnc_status attnc_cache_save(const attnc_cache* cache, void* bytes, size_t size);

/* Creates a cache from saved bytes, which it copies. `size` must be their saved size. `options`
 * must choose the library and the target of the layer that will use the cache. */
ATTNC_API attnc_status attnc_cache_load(const void* bytes, size_t size,
                                        const attnc_options* options, attnc_cache** cache);

typedef struct attnc_layer_args {
  size_t struct_size;
  const float* x; /* [batch, length, d_model], dense. */
  float* y;       /* The output, shaped like x. It may be x. */
  int64_t batch, length;

  /* Optional, [batch + 1]. x and y are then [length, d_model], and sequence b has their rows
   * starts[b] to starts[b + 1] - 1, from 0 to length. */
  const int32_t* starts;

  attnc_cache* cache; /* Optional. The tokens are appended to it, and attend to all of it. */
  attnc_tensor mask;  /* Optional, as for attention. With a cache, kv_length is its capacity. */
  const void* params; /* Optional, as for attention. */
  size_t params_size;
  int32_t bidirectional; /* 0: as the layer was created, which by default is causal. */
  int32_t threads;       /* 0: as the layer was created. */
  void* stream;          /* As for attention. */

  /* Optional output, dense [batch, length, heads, d_model]: each head's term in y. The terms and
   * the bias sum to y. */
  float* contributions;
  /* Optional. A call with statistics allocates. They are NaN for a head that is pruned or has a
   * gate of 0. */
  const attnc_statistics_args* statistics;

  /* The type of x and y: f32, f16 or bf16. Cast a pointer to a 16-bit type. 0: f32. */
  attnc_dtype dtype;

  /* Optional, in place of `cache`. Batch entry b is appended to sequences[b]. */
  attnc_paged_cache* paged_cache;
  const attnc_sequence* sequences;

  int32_t causal; /* Not 0: causal, even if the layer was created bidirectional. */

  /* Optional, one for each row of x: the positions that the rotary embedding takes. By default a
   * token's position is its place in its sequence. Causality and windows always go by that place.
   */
  const int32_t* positions;

  /* Of a cross layer: dense [batch, context_length, columns of k_weight], of x's type. Its keys and
   * values replace what `cache` holds, and later calls pass that cache and no context. */
  const void* context;
  int64_t context_length;

  float tolerance;       /* As for attention. 0: as the layer was created, */
  int32_t has_tolerance; /* unless this is set. */

  /* The rest are for the CPU alone. */

  /* Optional, [batch, 2]: how many tokens at each sequence's start, and at its end, are padding. Of
   * a cross layer, they are the context's. Padding has no key or value, takes no room in a cache,
   * and is not counted by places or by a mask's columns. Not with starts, contributions or
   * statistics. */
  const int32_t* padding;
  /* Not 0: padding has no query either, so its rows of y are zeros and a mask's rows do not count
   * it. Padding at the start of a sequence that already has tokens in the cache needs this. */
  int32_t skip_padding;

  /* Optional, in place of positions: the cosine and the sine that turn each pair of each row of x.
   * Each is f32 [1, batch or 1, length, at least rotary_dim / 2]. */
  attnc_tensor rotary_cos, rotary_sin;
} attnc_layer_args;
#define ATTNC_LAYER_ARGS_INIT ATTNC_INIT_(attnc_layer_args)

/* The size is enough for any call that has the same cache and threads as `largest`, no more
 * sequences, tokens or context, and padding or skip_padding only as `largest` has them. */
ATTNC_API attnc_status attnc_layer_workspace_size(const attnc_layer* layer,
                                                  const attnc_layer_args* largest, size_t* size);

/* Does not allocate, unless `workspace` is null, a paged cache's tables must grow, or the tokens
 * and their window are more than a cache has room for. */
ATTNC_API attnc_status attnc_layer_run(const attnc_layer* layer, const attnc_layer_args* args,
                                       void* workspace, size_t workspace_size);

/* One projection by itself, on the CPU, for a host whose operator cannot be a whole layer. It owns
 * a packed copy of its [width, depth] weight, and is immutable. Its products are always in f32. */
typedef struct attnc_projection attnc_projection;

ATTNC_API attnc_status attnc_projection_create(const attnc_matrix* weight,
                                               const attnc_options* options,
                                               attnc_projection** projection);
ATTNC_API void attnc_projection_destroy(attnc_projection* projection);

/* y = x times the weight's transpose. x is dense [rows, depth], and y is dense [rows, width]. They
 * must not overlap. */
ATTNC_API attnc_status attnc_projection_run(const attnc_projection* projection, const float* x,
                                            float* y, int64_t rows);

/* ---- Models ---------------------------------------------------------------------------------- */

/* A folder with config.json and safetensors, as Transformers saves them. One call at a time may use
 * it. `part` is "encoder", "decoder" or "cross", or a tower, "text" or "vision". It may be null if
 * the model has only one. */
typedef struct attnc_model attnc_model;

ATTNC_API attnc_status attnc_model_open(const char* folder, attnc_model** model);
ATTNC_API void attnc_model_destroy(attnc_model* model);

ATTNC_API attnc_status attnc_model_layers(const attnc_model* model, const char* part,
                                          int64_t* count);

/* Reads one layer's tensors, for attnc_layer_create or attnc_prune. The configuration lives until
 * the next read, and no longer than the model. Its proj_weight has d_model rows. A layer of a
 * hybrid model that has no softmax attention is ATTNC_UNSUPPORTED. */
ATTNC_API attnc_status attnc_model_read(attnc_model* model, const char* part, int64_t layer,
                                        const attnc_layer_config** config);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
