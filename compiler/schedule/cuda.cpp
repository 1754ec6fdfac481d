#include "compiler/schedule/cuda.h"

#include <algorithm>

namespace attnc::compiler::cuda {
namespace {

int widest(dsl::HeadShape head) {
  return head.dim == dsl::HeadShape::kAny ? dsl::kMaxHeadDim : std::max(head.dim, head.value_dim);
}

}  // namespace

bool suits_tensor_cores(dsl::HeadShape head) {
  return head.dim % kMmaSide == 0 && head.value_dim % kMmaSide == 0 && widest(head) <= 256;
}

bool suits_tensor_cores(dsl::DType type) {
  return type == dsl::DType::f16 || type == dsl::DType::bf16;
}

bool suits_warp_groups(dsl::HeadShape head) {
  return suits_tensor_cores(head) && head.dim % 64 == 0 && head.value_dim % 64 == 0;
}

// Wider heads give up keys, so that the sums, the scores and the last weights fit 240 registers.
GroupSchedule default_groups(dsl::HeadShape head) {
  return {
      .groups = 2, .keys = widest(head) <= 128 ? 128 : 64, .stages = 2, .overlap = 1, .turns = 1};
}

// With 32 rows a warp, each fragment of keys that is read from shared memory feeds two products.
// That is what keeps the tensor cores busy, so wider heads give up keys before they give up rows.
TileSchedule default_prefill(dsl::HeadShape head) {
  if (widest(head) <= 64) return {.rows = 128, .keys = 64, .warps = 4, .stages = 2};
  if (widest(head) <= 128) return {.rows = 128, .keys = 32, .warps = 4, .stages = 2};
  return {.rows = 64, .keys = 32, .warps = 4, .stages = 2};
}

// A block that is alone leaves the tensor cores idle at each of its barriers. The GPUs with little
// shared memory also have slower tensor cores, which 16 rows a warp can feed.
std::optional<TileSchedule> compact_prefill(dsl::HeadShape head) {
  const auto two_fit = [&](const TileSchedule& s) {
    return room_for_two(s, head) <= kLeastSharedBytes;
  };
  TileSchedule compact = default_prefill(head);
  compact.rows = kMmaSide * compact.warps;
  if (two_fit(default_prefill(head)) || !two_fit(compact)) return std::nullopt;
  return compact;
}

// Decode is bound by memory, so a block is one warp, with 16 KB or more on its way.
TileSchedule default_decode(dsl::HeadShape head) {
  const int keys = widest(head) <= 64 ? 64 : 32;
  return {.rows = kMmaSide, .keys = keys, .warps = 1, .stages = widest(head) <= 128 ? 3 : 2};
}

// The hashes take the registers of half of prefill's rows.
TileSchedule default_dropout(dsl::HeadShape head) {
  TileSchedule schedule = default_prefill(head);
  schedule.rows = 64;
  return schedule;
}

PlainSchedule default_plain(dsl::HeadShape head) {
  if (widest(head) <= 128) return {.rows = 32, .keys = 64, .threads = 128};
  if (widest(head) <= 256) return {.rows = 16, .keys = 32, .threads = 128};
  return {.rows = 8, .keys = 16, .threads = 128};
}

PlainSchedule default_plain_gradient(dsl::HeadShape head) {
  if (widest(head) <= 64) return {.rows = 32, .keys = 32, .threads = 128};
  if (widest(head) <= 128) return {.rows = 32, .keys = 16, .threads = 128};
  if (widest(head) <= 256) return {.rows = 16, .keys = 12, .threads = 128};
  return {.rows = 8, .keys = 4, .threads = 128};
}

// A step holds the logits, their gradient and their derivative, so it is shorter than prefill's.
TileSchedule default_gradient(dsl::HeadShape head, Pass pass) {
  const int step = widest(head) <= 128 ? 32 : 16;
  if (keeps_rows(pass))
    return {.rows = 64, .keys = widest(head) <= 64 ? 64 : step, .warps = 4, .stages = 2};
  return {.rows = step, .keys = 64, .warps = 4, .stages = 2};
}

bool holds_both_gradients(dsl::HeadShape head) { return head.dim + head.value_dim <= 320; }

int shared_bytes(const TileSchedule& s, dsl::HeadShape head) {
  return 2 * ((s.rows * head.dim) + (s.stages * s.keys * (head.dim + head.value_dim)));
}

// The driver reserves a kilobyte for each block.
int room_for_two(const TileSchedule& s, dsl::HeadShape head) {
  return (2 * shared_bytes(s, head)) + 1024;
}

int accumulators(const TileSchedule& s, dsl::HeadShape head) {
  return s.rows * (s.keys + head.value_dim) / (s.warps * kWarp);
}

}  // namespace attnc::compiler::cuda
