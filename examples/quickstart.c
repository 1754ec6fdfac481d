/* Causal attention through generated kernels: checks the result against a plain loop, and times it.
 */
#include "quickstart.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { HEADS = 8, LENGTH = 1024, DIM = 72, RUNS = 20 };

static float q[HEADS][LENGTH][DIM], k[HEADS][LENGTH][DIM], v[HEADS][LENGTH][DIM];
static float out[HEADS][LENGTH][DIM];

static void check(attnc_status status) {
  if (status == ATTNC_OK) return;
  fprintf(stderr, "attnc: %s\n", attnc_last_error());
  exit(EXIT_FAILURE); /* NOLINT(concurrency-mt-unsafe) */
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (1e-9 * (double)now.tv_nsec);
}

static float uniform(void) {
  static unsigned short state[3] = {1, 2, 3};
  return (float)((4 * erand48(state)) - 2); /* NOLINT(concurrency-mt-unsafe): one thread. */
}

/* Relative L2 error on every 37th row, against attention in double precision. */
static double error_against_reference(void) {
  double error = 0;
  double norm = 0;
  for (int row = 0; row < HEADS * LENGTH; row += 37) {
    const int h = row / LENGTH;
    const int i = row % LENGTH;
    double weighted[DIM] = {0};
    double total = 0;
    for (int j = 0; j <= i; ++j) {
      double score = 0;
      for (int d = 0; d < DIM; ++d) score += (double)q[h][i][d] * k[h][j][d];
      const double weight = exp(score / sqrt(DIM));
      for (int d = 0; d < DIM; ++d) weighted[d] += weight * v[h][j][d];
      total += weight;
    }
    for (int d = 0; d < DIM; ++d) {
      error += pow(out[h][i][d] - (weighted[d] / total), 2);
      norm += pow(weighted[d] / total, 2);
    }
  }
  return sqrt(error / norm);
}

int main(void) {
  for (int row = 0; row < HEADS * LENGTH; ++row) {
    for (int d = 0; d < DIM; ++d) {
      q[row / LENGTH][row % LENGTH][d] = uniform();
      k[row / LENGTH][row % LENGTH][d] = uniform();
      v[row / LENGTH][row % LENGTH][d] = uniform();
    }
  }

  attnc_attention_args args = ATTNC_ATTENTION_ARGS_INIT;
  args.q = attnc_bhsd(q, ATTNC_F32, 1, HEADS, LENGTH, DIM);
  args.k = attnc_bhsd(k, ATTNC_F32, 1, HEADS, LENGTH, DIM);
  args.v = attnc_bhsd(v, ATTNC_F32, 1, HEADS, LENGTH, DIM);
  args.out = attnc_bhsd(out, ATTNC_F32, 1, HEADS, LENGTH, DIM);
  args.causal = 1;
  attnc_options options = ATTNC_OPTIONS_INIT;
  options.library = &quickstart_library;

  attnc_plan* plan = NULL;
  check(attnc_plan_create(&args, &options, &plan));
  const size_t size = attnc_plan_workspace_size(plan);
  void* workspace = malloc(size);

  check(attnc_plan_run(plan, &args, workspace, size));
  const double start = seconds();
  for (int run = 0; run < RUNS; ++run) check(attnc_plan_run(plan, &args, workspace, size));
  const double elapsed = (seconds() - start) / RUNS;

  const double error = error_against_reference();
  const double flop = 4.0 * DIM * HEADS * LENGTH * (LENGTH + 1) / 2;
  printf("kernel: %s\n", attnc_plan_describe(plan));
  printf("error:  %.1e (relative L2, against f64)\n", error);
  printf("speed:  %.1f GFLOP/s on %d threads\n", flop / elapsed / 1e9, attnc_default_threads());
  free(workspace);
  attnc_plan_destroy(plan);
  return error < 1e-5 ? EXIT_SUCCESS : EXIT_FAILURE;
}
