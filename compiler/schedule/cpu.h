// CPU schedules: plain structs of named numbers, and their defaults.
#pragma once

#include "compiler/base/target.h"
#include "dsl/language/spec.h"

namespace attnc::compiler::cpu {

/// The accumulators of a product: `rows` x `vectors` vector registers.
struct RegisterTile {
  int rows;
  int vectors;
};

/// Many query rows: keys and values are staged once, and both products run from registers.
struct PrefillSchedule {
  RegisterTile score;         ///< Query rows x vectors of keys.
  RegisterTile weighted_sum;  ///< Query rows x vectors of value components.
  int key_block, tile_rows, edge_rows, item_rows, prefetch;  ///< See abi::Blocking.
  int short_keys, short_rows;                                ///< Likewise.
};

/// Few keys, or too few query rows to repay staging: the queries are in the lanes. It serves every
/// head, so it has no knobs but the two of prefill that say where it ends.
struct ShortSchedule {
  RegisterTile tile;  ///< Keys x vectors of queries, and query rows x vectors of value components.
  int key_block, tile_rows, edge_rows, item_rows, prefetch;  ///< See abi::Blocking.
};

/// Few query rows: keys and values are read once, where they are.
struct DecodeSchedule {
  int score_rows;                    ///< Query rows that share each load of a key. A power of two.
  RegisterTile weighted_sum;         ///< Fewer rows get more vectors.
  int key_block, prefetch, streams;  ///< See abi::Blocking.
  int max_rows;  ///< More rows than this repay staging, and take the prefill schedule.
};

/// The backward pass, which stages its operands as prefill does.
struct BackwardSchedule {
  RegisterTile score;  ///< Of Q K^T and dO V^T: query rows x vectors of keys.
  RegisterTile sum;    ///< Of dQ, dK and dV: query rows or keys x vectors of components.
  int key_block, tile_rows, edge_rows, item_rows, prefetch;  ///< See abi::Blocking.
};

struct ProjectionSchedule {
  RegisterTile tile;
  int row_block, column_block, depth_block, prefetch;  ///< See abi::ProjectionBlocking.
};

PrefillSchedule default_prefill(const CpuTarget& target, dsl::HeadShape head,
                                abi::Arithmetic arithmetic);
ShortSchedule short_schedule(const CpuTarget& target);
DecodeSchedule default_decode(const CpuTarget& target, dsl::HeadShape head, dsl::DType cache);
DecodeSchedule default_integer_decode(const CpuTarget& target);
BackwardSchedule default_backward(const CpuTarget& target, dsl::HeadShape head,
                                  abi::Arithmetic arithmetic);
ProjectionSchedule default_projection(const CpuTarget& target, abi::Arithmetic arithmetic);

/// Whether the accumulators, one row of the vector operand and a broadcast all fit.
bool fits_registers(const CpuTarget& target, RegisterTile tile,
                    abi::Arithmetic arithmetic = abi::Arithmetic::f32);

}  // namespace attnc::compiler::cpu
