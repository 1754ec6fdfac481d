// One thread's part of the backward pass (see dsl/algorithm/gradient.h).
#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/cpu/backward/param_gradients.h"
#include "runtime/cpu/backward/relay.h"
#include "runtime/cpu/backward/saved_tiles.h"
#include "runtime/cpu/tiles/scorer.h"

namespace attnc::runtime {

class BackwardWorker : Scorer {
 public:
  /// What a run works on. Without one, a worker can only be measured.
  struct Job {
    const Problem& problem;
    const attnc_gradient_args& gradients;
    double* d_sinks;  ///< [sequences][heads], which are summed at the end.
    ParamGradients& d_params;
    bool careful;               ///< See quarantine.h.
    std::atomic<bool>& spoilt;  ///< Set if a gradient is not finite.
  };

  BackwardWorker(Arena& arena, const Selection& selection, int64_t max_rows, int64_t max_keys,
                 const Job* job = nullptr);

  /// Returns when the leg has caught up, and has written all that it completes.
  void run(const Relay::Leg& leg);

 private:
  /// The rows of queries or of d_out, as the operand of a sum over rows.
  struct RowOperand {
    RowOperand(Arena& arena, const Backend& backend, int64_t rows, int64_t width)
        : interleaved(arena, backend, Staged::kInterleaved, rows, width),
          quarantine(arena, backend, Quarantine::kQueries, rows, width) {}

    Staged interleaved;
    Quarantine quarantine;
    const Staged* staged = nullptr;
  };

  void prepare_rows();
  /// `as_rows` already has `factor` times the tensor's rows.
  void load(RowOperand& operand, const attnc_tensor& tensor, const Staged& as_rows, float factor);
  float d_lse_of(int64_t row) const;
  float sink_of(int64_t row) const;
  /// Each of these two leaves in `normaliser_` what abi::RowGradientArgs takes.
  void use_stored_results();
  void recompute_results();
  /// Returns the weights in `scores_` after any dropout.
  float* apply_dropout(const Tile& tile);
  bool has_derivative() const;
  /// Leaves a tile's weights in `scores_` and its d_logits in `d_logits_`, and returns the weights
  /// after dropout.
  float* find_weights_and_d_logits(const Tile& tile);
  void find_d_logits(const Tile& tile, const float* kept);
  /// Adds `tile`^T times the item's rows to `total`, which has a row for each key.
  void add_transposed(abi::Kernel<abi::AccumulateArgs> product, const Tile& tile,
                      const float* weights, const RowOperand& item_rows, float* total,
                      int64_t width);
  void propagate(const Tile& tile, const KeySums& sums);
  void add_to_mask(const Tile& tile);
  void add_to_params(const Tile& tile);
  void add_what_misses_the_keys();
  void write_keys(const Relay::Leg& leg, const attnc_tensor& tensor, const float* sums,
                  float divisor);

  const abi::Backward& products_;
  const Job* job_;
  Partial d_queries_;  // whose `sum` is the divisor that applies the scale
  Partial normaliser_;
  Staged outputs_, d_outputs_;
  RowOperand query_operand_, d_output_operand_;
  Staged interleaved_tile_;
  float *delta_, *d_sinks_;
  float *kept_weights_, *d_logits_, *derivatives_;
  const void** key_rows_;
  float* divisors_;
  bool recomputes_;  // whether D and the normaliser come from a pass over the keys
  SavedTiles saved_;
  float *inputs_, *terms_;
  int32_t* offsets_;
  ParamCache d_params_;
};

}  // namespace attnc::runtime
