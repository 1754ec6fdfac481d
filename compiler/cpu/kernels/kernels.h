// Each function fills a builder with the kernel of the same name in runtime/abi/kernel_abi.h.
#pragma once

#include "compiler/cpu/builder/kernel_builder.h"
#include "compiler/schedule/cpu.h"
#include "dsl/language/spec.h"

namespace attnc::compiler::cpu {

// prefill.cpp and decode.cpp: the products, where nearly all the time goes.
void prefill_score(KernelBuilder& k, RegisterTile largest, int head_dim);
void prefill_weighted_sum(KernelBuilder& k, RegisterTile largest, int value_dim);
void decode_score(KernelBuilder& k, RegisterTile largest, int dim, dsl::DType cache);
void decode_weighted_sum(KernelBuilder& k, RegisterTile largest, int value_dim, dsl::DType cache);

// projection.cpp
void project(KernelBuilder& k, RegisterTile tile, dsl::DType type);
void rotate(KernelBuilder& k);

// backward.cpp. Its fifth product is prefill_score.
void d_logits(KernelBuilder& k, RegisterTile largest, int value_dim);
void d_query(KernelBuilder& k, RegisterTile tile, int dim);
void d_key(KernelBuilder& k, RegisterTile tile, int dim);
void d_value(KernelBuilder& k, RegisterTile tile, int value_dim);
void delta(KernelBuilder& k);
void running_delta(KernelBuilder& k);
void recompute_weights(KernelBuilder& k);
void d_scores(KernelBuilder& k);

// masking.cpp: specialised by the spec's expressions.
void adjust(KernelBuilder& k, const dsl::Spec& spec, bool with_derivatives);
void classify(KernelBuilder& k, const dsl::Spec& spec);
void scan_mask(KernelBuilder& k);

// softmax.cpp
void softmax(KernelBuilder& k);
void drop(KernelBuilder& k);
void merge(KernelBuilder& k);

// statistics.cpp
void summarise(KernelBuilder& k);

// staging.cpp: specialised by type.
void widen(KernelBuilder& k, dsl::DType type);
void pack(KernelBuilder& k, dsl::DType type);
void narrow(KernelBuilder& k, dsl::DType type);

}  // namespace attnc::compiler::cpu
