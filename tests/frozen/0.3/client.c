/* Calls every function that attnc 0.3 added, on problems whose answers can be worked out by hand.
 * It runs in its own folder. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "attnc.h"

#define EXPECT(condition)                                                            \
  if (!(condition)) {                                                                \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, attnc_last_error()); \
    exit(1);                                                                         \
  }
#define OK(call) EXPECT((call) == ATTNC_OK)
#define NEAR(a, b) EXPECT(fabs((a) - (b)) < 1e-4)

static const float zeros[4] = {0}, identity[4] = {1, 0, 0, 1};

static attnc_tensor rows(const float* data, int count, int width) {
  return attnc_bhsd(data, ATTNC_F32, 1, 1, count, width);
}

static attnc_matrix square(const float* data) {
  const attnc_matrix matrix = {data, ATTNC_F32, 2, 2, 2, 1};
  return matrix;
}

/* The keys have the weights 1/4 and 3/4. The values are 4 and 8, in another type. */
static void attention(void) {
  const float q = 1, k[2] = {0, 1.0986123f};
  const uint16_t v[2] = {0x4400, 0x4800};
  float out;
  attnc_attention_args args = ATTNC_ATTENTION_ARGS_INIT;
  args.q = rows(&q, 1, 1);
  args.k = rows(k, 2, 1);
  args.v = attnc_bhsd(v, ATTNC_F16, 1, 1, 2, 1);
  args.out = rows(&out, 1, 1);
  args.tolerance = 0.01f;
  attnc_plan* plan;
  OK(attnc_plan_create(&args, NULL, &plan));
  printf("attnc %s: %s\n", attnc_version(), attnc_plan_describe(plan));
  attnc_plan_destroy(plan);
  OK(attnc_attention(&args, NULL));
  NEAR(out, 7);
}

static void projection(void) {
  const float w[4] = {1, 2, 3, 4}, x[2] = {1, 10};
  const attnc_matrix weight = square(w);
  attnc_projection* product;
  float y[2];
  OK(attnc_projection_create(&weight, NULL, &product));
  OK(attnc_projection_run(product, x, y, 1));
  EXPECT(y[0] == 21 && y[1] == 43);
  attnc_projection_destroy(product);
}

/* This layer gives the mean of the tokens that it sees. */
static attnc_layer* averaging(int with_longrope) {
  static const float short_factor = 1, long_factor = 2;
  attnc_rotary_scaling scaling = ATTNC_ROTARY_SCALING_INIT;
  scaling.rope_type = ATTNC_ROPE_LONGROPE;
  scaling.factor = 2;
  scaling.original_max_position_embeddings = 4;
  scaling.short_factor = &short_factor;
  scaling.long_factor = &long_factor;
  attnc_layer_config config = ATTNC_LAYER_CONFIG_INIT;
  config.heads = 1;
  config.q_weight = square(zeros);
  config.k_weight = config.v_weight = config.proj_weight = square(identity);
  if (with_longrope) {
    config.rotary = ATTNC_ROTARY_HALVES;
    config.rotary_scaling = &scaling;
  }
  attnc_layer* layer;
  OK(attnc_layer_create(&config, NULL, &layer));
  return layer;
}

/* Each saved cache is full, with the tokens 101 to 105. The next is 106, before one of padding. */
static void step(const char* saved, int with_longrope) {
  char bytes[1024];
  FILE* file = fopen(saved, "rb");
  EXPECT(file != NULL);
  const size_t size = fread(bytes, 1, sizeof bytes, file);
  fclose(file);

  const int32_t first = 0, padding[2] = {0, 1};
  float x[2][2] = {{106, 106}, {-1, -1}}, k[2][2], v[2][2];
  attnc_layer* layer = averaging(with_longrope);
  attnc_layer_args args = ATTNC_LAYER_ARGS_INIT;
  attnc_cache* full;
  OK(attnc_cache_load(bytes, size, NULL, &full));
  OK(attnc_cache_select(full, &first, 1, 8, &args.cache));
  args.x = args.y = x[0];
  args.batch = 1;
  args.length = 2;
  args.padding = padding;
  args.skip_padding = 1;
  OK(attnc_layer_run(layer, &args, NULL, 0));
  NEAR(x[0][0], 103.5);
  EXPECT(x[1][0] == 0);

  const attnc_tensor keys = rows(k[0], 2, 2), values = rows(v[0], 2, 2);
  OK(attnc_cache_read(args.cache, &keys, &values));
  NEAR(v[0][0], 105);
  if (!with_longrope) NEAR(k[0][1], 105);
  attnc_cache_destroy(full);
  attnc_cache_destroy(args.cache);
  attnc_layer_destroy(layer);
}

int main(void) {
  attention();
  projection();
  step("longrope.cache", 1);
  step("centred.cache", 0);
  return 0;
}
