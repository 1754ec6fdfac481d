/* Loads one attention layer of a published model, and decodes with it.
 * usage: example_pretrained FOLDER LAYER */
#include <attnc/attnc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { kPrompt = 40, kTokens = 48 };

static void check(attnc_status status) {
  if (status == ATTNC_OK) return;
  fprintf(stderr, "%s\n", attnc_last_error());
  exit(EXIT_FAILURE); /* NOLINT(concurrency-mt-unsafe) */
}

static void run(const attnc_layer* layer, attnc_cache* cache, const float* x, float* y,
                int64_t tokens) {
  attnc_layer_args args = ATTNC_LAYER_ARGS_INIT;
  args.x = x;
  args.y = y;
  args.batch = 1;
  args.length = tokens;
  args.cache = cache;
  check(attnc_layer_run(layer, &args, NULL, 0));
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s FOLDER LAYER\n", argv[0]);
    return 2;
  }

  /* To use what `attnc generate --model` wrote, pass options that name its library. */
  attnc_model* model = NULL;
  const attnc_layer_config* config = NULL;
  attnc_layer* layer = NULL;
  check(attnc_model_open(argv[1], &model));
  check(attnc_model_read(model, "decoder", strtol(argv[2], NULL, 10), &config));
  check(attnc_layer_create(config, NULL, &layer));
  const int64_t width = config->proj_weight.rows;
  attnc_model_destroy(model); /* The layer has its own copy of the weights. */

  /* These stand for what the rest of the model would give the layer. */
  const int64_t count = kTokens * width;
  float* const x = malloc(3 * count * sizeof(float));
  if (!x) return EXIT_FAILURE;
  float* const stepped = x + count;
  float* const whole = stepped + count;
  for (int64_t i = 0; i < count; ++i) x[i] = sinf((float)(i * i % 1009));

  attnc_cache* cache = NULL;
  check(attnc_cache_create(layer, 1, kTokens, ATTNC_F32, &cache));
  run(layer, cache, x, stepped, kPrompt);
  for (int64_t token = kPrompt; token < kTokens; ++token)
    run(layer, cache, x + (token * width), stepped + (token * width), 1);

  run(layer, NULL, x, whole, kTokens);
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < count; ++i) {
    error += pow(stepped[i] - whole[i], 2);
    size += pow(whole[i], 2);
  }
  printf("%s\ndecoded %d tokens, which differ from one call by %.1e\n", attnc_layer_describe(layer),
         kTokens - kPrompt, sqrt(error / size));

  attnc_cache_destroy(cache);
  attnc_layer_destroy(layer);
  free(x);
  return sqrt(error / size) < 1e-4 ? EXIT_SUCCESS : EXIT_FAILURE;
}
