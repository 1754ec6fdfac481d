/* Calls every function of attnc 0.1, on problems whose answers can be worked out by hand. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "attnc.h"

#define EXPECT(condition)                                                            \
  if (!(condition)) {                                                                \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, attnc_last_error()); \
    exit(1);                                                                         \
  }
#define OK(call) EXPECT((call) == ATTNC_OK)
#define NEAR(a, b) EXPECT(fabs((a) - (b)) < 1e-5)

static attnc_tensor rows(const float* data, int count, int width) {
  return attnc_bhsd(data, ATTNC_F32, 1, 1, count, width);
}

/* The second query gives its two keys the weights 1/4 and 3/4. */
static void attention(void) {
  const float q[2] = {1, 1}, k[2] = {0, 1.0986123f}, v[2] = {4, 8}, d_out[2] = {0, 1};
  float out[2], lse[2], d_k[2], d_v[2], weights[4], distance[2], merged[2];
  attnc_attention_args args = ATTNC_ATTENTION_ARGS_INIT;
  args.q = rows(q, 2, 1);
  args.k = rows(k, 2, 1);
  args.v = attnc_bshd(v, ATTNC_F32, 1, 2, 1, 1);
  args.out = rows(out, 2, 1);
  args.lse = rows(lse, 2, 1);
  args.causal = 1;
  attnc_options options = ATTNC_OPTIONS_INIT;
  options.threads = attnc_default_threads();
  OK(attnc_attention(&args, &options));
  NEAR(out[0], 4);
  NEAR(out[1], 7);
  NEAR(lse[1], log(4));

  attnc_gradient_args gradients = ATTNC_GRADIENT_ARGS_INIT;
  gradients.d_out = rows(d_out, 2, 1);
  gradients.d_v = rows(d_v, 2, 1);
  OK(attnc_attention_backward(&args, &gradients, NULL));
  NEAR(d_v[1], 0.75);

  attnc_plan* plan;
  size_t size;
  OK(attnc_plan_create(&args, NULL, &plan));
  OK(attnc_plan_backward_workspace_size(plan, &size));
  size += attnc_plan_workspace_size(plan);
  void* workspace = malloc(size);
  gradients.d_k = rows(d_k, 2, 1);
  OK(attnc_plan_run(plan, &args, workspace, size));
  OK(attnc_plan_run_backward(plan, &args, &gradients, workspace, size));
  NEAR(d_k[0], -0.75);
  printf("attnc %s: %s\n", attnc_version(), attnc_plan_describe(plan));
  free(workspace);
  attnc_plan_destroy(plan);

  attnc_weights_args selection = ATTNC_WEIGHTS_ARGS_INIT;
  selection.weights = rows(weights, 2, 2);
  OK(attnc_attention_weights(&args, &selection, NULL));
  NEAR(weights[2], 0.25);

  attnc_statistics_args statistics = ATTNC_STATISTICS_ARGS_INIT;
  statistics.distance = rows(distance, 2, 1);
  OK(attnc_attention_statistics(&args, &statistics, NULL));
  NEAR(distance[1], 0.25);

  const attnc_tensor outs[2] = {args.out, args.q}, lses[2] = {args.lse, args.lse};
  attnc_merge_args merge = ATTNC_MERGE_ARGS_INIT;
  merge.parts = 2;
  merge.outs = outs;
  merge.lses = lses;
  merge.out = rows(merged, 2, 1);
  OK(attnc_merge(&merge, NULL));
  NEAR(merged[1], 4);

  /* A seed must go on dropping the same weights. */
  const float zeros[32] = {0};
  float kept[32];
  unsigned long pattern = 0;
  args.q = rows(zeros, 1, 1);
  args.k = rows(zeros, 32, 1);
  args.dropout = 0.5;
  args.dropout_seed = 2026;
  selection.weights = rows(kept, 1, 32);
  OK(attnc_attention_weights(&args, &selection, NULL));
  for (int j = 0; j < 32; ++j) pattern |= (unsigned long)(kept[j] != 0) << j;
  EXPECT(pattern == 0x364860ECUL);

  args.softcap = -1;
  EXPECT(attnc_attention_weights(&args, &selection, NULL) == ATTNC_INVALID_ARGUMENT);
}

/* With zero queries and keys, the head that remains gives the running mean of its component. */
static void layer(void) {
  enum { D = 64 };
  static float qkv[3 * D][D], proj[D][D], x[2][D], y[D];
  for (int d = 0; d < D; ++d) {
    qkv[2 * D + d][d] = proj[d][d] = 1;
    x[0][d] = 2;
    x[1][d] = (float)d;
  }
  attnc_layer_config config = ATTNC_LAYER_CONFIG_INIT;
  config.heads = 2;
  config.qkv_weight = attnc_dense(qkv, ATTNC_F32, 3 * D, D);
  config.proj_weight = attnc_dense(proj, ATTNC_F32, D, D);
  const int32_t first = 0;
  attnc_pruned* pruned;
  attnc_layer* layer;
  OK(attnc_prune(&config, &first, 1, &pruned));
  OK(attnc_layer_create(attnc_pruned_config(pruned), NULL, &layer));
  attnc_pruned_destroy(pruned);
  EXPECT(strlen(attnc_layer_describe(layer)) > 0);

  attnc_layer_args args = ATTNC_LAYER_ARGS_INIT;
  size_t size;
  int64_t length;
  args.batch = args.length = 1;
  args.y = y;
  OK(attnc_cache_create(layer, 1, 4, ATTNC_F16, &args.cache));
  OK(attnc_layer_workspace_size(layer, &args, &size));
  void* workspace = malloc(size);
  for (int token = 0; token < 2; ++token) {
    args.x = x[token];
    OK(attnc_layer_run(layer, &args, workspace, size));
  }
  NEAR(y[10], 0);
  NEAR(y[40], 21);
  OK(attnc_cache_truncate(args.cache, 0, 1));
  OK(attnc_cache_length(args.cache, 0, &length));
  EXPECT(length == 1);
  free(workspace);
  attnc_cache_destroy(args.cache);
  attnc_layer_destroy(layer);
}

int main(void) {
  attention();
  layer();
  return 0;
}
