// Each function fills a builder with the kernel of the same name in runtime/abi/kernel_abi.h.
#pragma once

#include "compiler/cpu/builder/kernel_builder.h"
#include "compiler/schedule/cpu.h"
#include "dsl/language/spec.h"

namespace attnc::compiler::cpu {

using abi::Arithmetic;

// prefill.cpp and decode.cpp: the products, where nearly all the time goes.
void prefill_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, int head_dim,
                   Arithmetic arithmetic);
void prefill_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, int value_dim,
                          Arithmetic arithmetic);
void decode_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, int dim, dsl::DType cache,
                  int streams);
void decode_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, int value_dim,
                         dsl::DType cache, int streams);

// short.cpp: the same for every head dimension and type.
void short_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest);
void short_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest);

// integer_decode.cpp: specialised by the cache's type, and not by the head dimension.
void integer_score(Kernel<abi::ScoreArgs>& k, RegisterTile largest, dsl::DType cache,
                   Arithmetic arithmetic, int streams);
void integer_weighted_sum(Kernel<abi::WeightedSumArgs>& k, RegisterTile largest, dsl::DType cache,
                          int streams);

// projection.cpp
void project(Kernel<abi::ProjectArgs>& k, RegisterTile tile, dsl::DType type,
             Arithmetic arithmetic);
void round_rows(Kernel<abi::RoundArgs>& k, dsl::DType type, Arithmetic arithmetic);
void rotate(Kernel<abi::RotateArgs>& k);
void normalise(Kernel<abi::NormaliseArgs>& k);
void gate(Kernel<abi::GateArgs>& k);

// backward.cpp. Its fifth product is prefill_score.
void d_logits(Kernel<abi::LogitsArgs>& k, RegisterTile largest, int value_dim,
              Arithmetic arithmetic);
void d_query(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int dim, Arithmetic arithmetic);
void d_key(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int dim, Arithmetic arithmetic);
void d_value(Kernel<abi::AccumulateArgs>& k, RegisterTile tile, int value_dim,
             Arithmetic arithmetic);
void delta(Kernel<abi::DeltaArgs>& k);
void running_delta(Kernel<abi::RunningDeltaArgs>& k);
void row_gradients(Kernel<abi::RowGradientArgs>& k);
void restore(Kernel<abi::RestoreArgs>& k);
void recompute_weights(Kernel<abi::RecomputeWeightsArgs>& k, Arithmetic arithmetic);
void d_scores(Kernel<abi::ChainArgs>& k);

// masking.cpp: specialised by the spec's expressions.
enum class Adjusting : uint8_t { forward, with_derivatives, chosen_keys, short_tile };
void adjust(Kernel<abi::AdjustArgs>& k, const dsl::Spec& spec, Adjusting kind);
int32_t steps_with_derivatives(const dsl::Spec& spec, const CpuTarget& target);
void param_terms(Kernel<abi::ParamTermsArgs>& k, const dsl::Spec& spec);
void classify(Kernel<abi::ClassifyArgs>& k, const dsl::Spec& spec);
void scan_mask(Kernel<abi::ScanMaskArgs>& k);

// softmax.cpp
void softmax(Kernel<abi::SoftmaxArgs>& k, Arithmetic arithmetic);
void short_softmax(Kernel<abi::SoftmaxArgs>& k);
void rank(Kernel<abi::RankArgs>& k);
void drop(Kernel<abi::DropArgs>& k, bool is_short);
void merge(Kernel<abi::MergeArgs>& k);
void from_logit(Kernel<abi::RowArgs>& k);
void to_logit(Kernel<abi::RowArgs>& k);

// quantising.cpp: specialised by type and arithmetic.
void quantise(Kernel<abi::QuantiseArgs>& k, dsl::DType type, Arithmetic arithmetic);
void interleave(Kernel<abi::QuantiseArgs>& k, dsl::DType type, Arithmetic arithmetic);
void transpose(Kernel<abi::TransposeArgs>& k, Arithmetic arithmetic);
void quantise_weights(Kernel<abi::QuantiseWeightsArgs>& k, Arithmetic arithmetic);

// statistics.cpp
void summarise(Kernel<abi::SummariseArgs>& k);

// staging.cpp: specialised by type.
void widen(Kernel<abi::WidenArgs>& k, dsl::DType type);
void pack(Kernel<abi::WidenArgs>& k, dsl::DType type);
void narrow(Kernel<abi::NarrowArgs>& k, dsl::DType type);

}  // namespace attnc::compiler::cpu
