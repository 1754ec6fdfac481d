// Each function fills a builder with the kernel of the same name in runtime/kernel_abi.h.
#pragma once

#include "compiler/cpu/kernel_builder.h"
#include "compiler/cpu/schedule.h"
#include "dsl/spec.h"

namespace attnc::compiler::cpu {

// products.cpp: specialised by head dimension.
void prefill_score(KernelBuilder& k, int dim, const PrefillSchedule& schedule);
void prefill_weigh(KernelBuilder& k, int value_dim, const PrefillSchedule& schedule);
void decode_score(KernelBuilder& k, int dim, dsl::DType cache, const DecodeSchedule& schedule);
void decode_weigh(KernelBuilder& k, int value_dim, dsl::DType cache,
                  const DecodeSchedule& schedule);
void project(KernelBuilder& k, dsl::DType weights, const ProjectionSchedule& schedule);

// masking.cpp: specialised by the spec's expressions.
void adjust(KernelBuilder& k, const dsl::Spec& spec);
void classify(KernelBuilder& k, const dsl::Spec& spec);
void survey(KernelBuilder& k);

// softmax.cpp
void softmax(KernelBuilder& k);
void merge(KernelBuilder& k);

// staging.cpp: specialised by type.
void widen(KernelBuilder& k, dsl::DType type);
void pack(KernelBuilder& k, dsl::DType type);
void narrow(KernelBuilder& k, dsl::DType type);
void rotate(KernelBuilder& k);

}  // namespace attnc::compiler::cpu
