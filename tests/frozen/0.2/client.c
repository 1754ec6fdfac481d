/* Calls every function that attnc 0.2 added, on problems whose answers can be worked out by hand.
 * It runs in its own folder. */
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

/* Of three keys, the query chooses two, and gives them the weights 1/4 and 3/4. */
static void attention(void) {
  const float q = 1, k[3] = {0, 9, 1.0986123f}, v[3] = {4, 100, 8};
  const int32_t chosen[3] = {2, -1, 0};
  float out, lse;
  attnc_attention_args args = ATTNC_ATTENTION_ARGS_INIT;
  args.q = rows(&q, 1, 1);
  args.k = rows(k, 3, 1);
  args.v = rows(v, 3, 1);
  args.out = rows(&out, 1, 1);
  args.lse = rows(&lse, 1, 1);

  attnc_plan* plan;
  attnc_gradient_args gradients = ATTNC_GRADIENT_ARGS_INIT;
  size_t size;
  OK(attnc_plan_create(&args, NULL, &plan));
  OK(attnc_plan_gradients_workspace_size(plan, &args, &gradients, &size));
  printf("attnc %s: %s\n", attnc_version(), attnc_plan_describe(plan));
  attnc_plan_destroy(plan);

  attnc_options options = ATTNC_OPTIONS_INIT;
  options.arithmetic = "f32";
  args.indices = chosen;
  args.index_heads = 1;
  args.index_count = 3;
  OK(attnc_attention(&args, &options));
  NEAR(out, 7);
}

/* A q8_0 block is an f16 scale and then its integers. */
static void quantize(void) {
  const float x[32] = {127, -3};
  signed char block[34];
  attnc_quantize_args args = ATTNC_QUANTIZE_ARGS_INIT;
  args.x = rows(x, 1, 32);
  args.out = attnc_bhsd(block, ATTNC_Q8_0, 1, 1, 1, 32);
  OK(attnc_quantize(&args, NULL));
  EXPECT(block[1] == 0x3C && block[2] == 127 && block[3] == -3);
}

/* With a query of zero, each sequence gives the mean of its values. */
static void pages(void) {
  const float zeros[3] = {0}, v[3] = {2, 4, 9};
  const attnc_tensor keys = rows(zeros, 3, 1), values = rows(v, 3, 1);
  attnc_paged_cache_config config = ATTNC_PAGED_CACHE_CONFIG_INIT;
  config.pages = 4;
  config.page_size = 2;
  config.kv_heads = config.head_dim = 1;
  config.dtype = ATTNC_F16;
  attnc_paged_cache* cache;
  attnc_sequence both[2];
  int64_t count;
  OK(attnc_paged_cache_create(&config, NULL, &cache));
  OK(attnc_sequence_create(cache, &both[0]));
  OK(attnc_sequence_append(cache, both[0], &keys, &values));
  OK(attnc_sequence_fork(cache, both[0], &both[1]));
  OK(attnc_sequence_truncate(cache, both[1], 2));
  OK(attnc_sequence_length(cache, both[1], &count));
  EXPECT(count == 2);

  float out[2];
  attnc_attention_args args = ATTNC_ATTENTION_ARGS_INIT;
  args.q = attnc_bhsd(zeros, ATTNC_F32, 2, 1, 1, 1);
  args.out = attnc_bhsd(out, ATTNC_F32, 2, 1, 1, 1);
  OK(attnc_paged_cache_attention(cache, both, 2, &args, NULL));
  NEAR(out[0], 5);
  NEAR(out[1], 3);
  OK(attnc_sequence_release(cache, both[0]));
  OK(attnc_paged_cache_free_pages(cache, &count));
  EXPECT(count == 3);
  attnc_paged_cache_destroy(cache);
}

/* The model's one layer gives the mean of the tokens that it sees. Each saved cache was given the
 * tokens 1 to 5 in one sequence, and 10 times those in another. */
static void step(const attnc_layer_config* config, const char* saved, float expected) {
  char bytes[1024], again[1024];
  FILE* file = fopen(saved, "rb");
  EXPECT(file != NULL);
  size_t size = fread(bytes, 1, sizeof bytes, file);
  fclose(file);

  attnc_layer* layer;
  attnc_layer_args args = ATTNC_LAYER_ARGS_INIT;
  const int32_t swapped[2] = {1, 0};
  float x[2][2] = {{60, 60}, {6, 6}};
  OK(attnc_layer_create(config, NULL, &layer));
  OK(attnc_cache_load(bytes, size, NULL, &args.cache));
  OK(attnc_cache_reorder(args.cache, swapped, 2));
  args.x = args.y = x[0];
  args.batch = 2;
  args.length = 1;
  OK(attnc_layer_run(layer, &args, NULL, 0));
  NEAR(x[0][0] / 10, expected);
  NEAR(x[1][1], expected);
  OK(attnc_cache_saved_size(args.cache, &size));
  EXPECT(size <= sizeof again);
  OK(attnc_cache_save(args.cache, again, size));

  attnc_unpacked_weights weights = ATTNC_UNPACKED_WEIGHTS_INIT;
  weights.proj_weight = rows(x[0], 2, 2);
  OK(attnc_layer_read_weights(layer, &weights));
  EXPECT(x[0][0] == 1 && x[0][1] == 0);
  attnc_cache_destroy(args.cache);
  attnc_layer_destroy(layer);
}

static void model(void) {
  attnc_model* model;
  const attnc_layer_config* read;
  int64_t count;
  OK(attnc_model_open("model", &model));
  OK(attnc_model_layers(model, NULL, &count));
  EXPECT(count == 1);
  OK(attnc_model_read(model, NULL, 0, &read));
  attnc_layer_config config = ATTNC_LAYER_CONFIG_INIT;
  memcpy(&config, read, sizeof config);
  config.struct_size = sizeof config;
  step(&config, "plain.cache", 3.5f);
  config.has_window = 1;
  config.window_left = 2;
  step(&config, "sliding.cache", 5);
  attnc_model_destroy(model);
}

int main(void) {
  attention();
  quantize();
  pages();
  model();
  return 0;
}
