#include "runtime/cpu/backward/relay.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <thread>

#include "runtime/threads/cores.h"

namespace attnc::runtime {
namespace {

// Beyond this, threads share lanes instead of having one each.
constexpr size_t kMostForLanes = size_t{64} << 20;

/// What is waited for is a block away, unless its thread has lost its core.
void back_off(int64_t attempts) { attempts < 1000 ? relax() : std::this_thread::yield(); }

}  // namespace

Relay::Lane::Lane(Arena& arena, const Selection& selection, int64_t items, int64_t keys)
    : sums{arena.take<float>(keys, selection.backend.padded(selection.signature.dim)),
           arena.take<float>(keys, selection.backend.padded(selection.signature.value_dim))},
      reached(arena.take<int64_t>(items)) {}

Relay::Relay(Arena& arena, const Selection& selection, const Extents& largest, int64_t threads)
    : selection_(selection), group_(largest.group()), lanes_(arena.take<Lane>(threads)) {
  const size_t one = size_of<Lane>(selection, items_in(largest.q_length), largest.kv_length);
  pool_size_ = std::max(one, std::min(one * threads, kMostForLanes));
  pool_ = arena.take<std::byte>(static_cast<int64_t>(pool_size_));
}

int64_t Relay::items_in(int64_t queries) const {
  return std::max<int64_t>(1, ceil_div(queries * group_, selection_.backward->blocking.item_rows));
}

Executor Relay::start(const Problem& problem, Sharing sharing, const Executor& available) {
  const Extents& e = problem.extents;
  problem_ = &problem;
  sharing_ = sharing;
  waiting_ = {0, e.sequences * e.kv_heads};
  unstarted_ = waiting_.size();
  chain_length_ = (sharing.batch ? e.sequences : 1) * (sharing.heads ? e.kv_heads : 1);

  int64_t most_items = 1;
  int64_t most_keys = 0;
  int64_t all_items = 0;
  double pairs = 0;
  for (int64_t b = 0; b < e.sequences; ++b) {
    const Sequence s = problem.sequence(b);
    most_items = std::max(most_items, items_in(s.q_length));
    most_keys = std::max(most_keys, s.kv_length);
    all_items += items_in(s.q_length) * e.kv_heads;
    pairs += static_cast<double>(s.q_length * e.heads) * static_cast<double>(s.kv_length);
  }
  const Signature& signature = selection_.signature;
  Executor executor = available.for_work(
      pairs * static_cast<double>((3 * signature.dim) + (2 * signature.value_dim)));
  executor.threads = std::min(executor.threads, all_items);

  const size_t one = size_of<Lane>(selection_, most_items, most_keys);
  lane_count_ = std::min(executor.threads, static_cast<int64_t>(pool_size_ / one));
  Arena arena(pool_);
  for (Lane& lane : std::span(lanes_, lane_count_))
    std::construct_at(&lane, arena, selection_, most_items, most_keys);
  return executor;
}

std::pair<Sequence, int64_t> Relay::locate(int64_t head) const {
  const Extents& e = problem_->extents;
  if (sharing_.batch) return {problem_->sequence(head % e.sequences), head / e.sequences};
  return {problem_->sequence(head / e.kv_heads), head % e.kv_heads};
}

void Relay::refill(Lane& lane) {
  if (lane.busy) return;
  if (lane.heads.empty()) {
    if (waiting_.empty()) return;
    lane.heads = {waiting_.begin, waiting_.begin += chain_length_};
  }
  lane.busy = true;
  --unstarted_;
  lane.items = {0, items_in(locate(lane.heads.begin).first.q_length)};
  std::fill_n(lane.reached, lane.items.end, -1);
}

Relay::Leg Relay::take(Lane& lane) {
  const int64_t item = lane.items.begin++;
  Leg leg;
  std::tie(leg.sequence, leg.kv_head) = locate(lane.heads.begin);
  // The last rows come first: under a causal mask they have the most keys.
  leg.rows = Range{0, leg.sequence.q_length * group_}.piece(
      lane.items.last() - item, selection_.backward->blocking.item_rows);
  leg.sums = lane.sums;
  leg.is_first = item == 0;
  leg.is_last = lane.items.empty();
  leg.lane_ = &lane;
  leg.reached_ = lane.reached + item;
  return leg;
}

std::optional<Relay::Leg> Relay::claim(int64_t thread) {
  for (int64_t attempts = 0;; back_off(attempts++)) {
    const std::scoped_lock lock(mutex_);
    Lane& own = lanes_[thread % lane_count_];
    refill(own);
    if (!own.items.empty()) return take(own);
    const std::span lanes(lanes_, lane_count_);
    for (Lane& lane : lanes) refill(lane);
    Lane& fullest = *std::ranges::max_element(lanes, {}, [](Lane& l) { return l.items.size(); });
    if (!fullest.items.empty()) return take(fullest);
    if (unstarted_ == 0) return std::nullopt;
  }
}

void Relay::Leg::await(int64_t key) const {
  for (int64_t attempts = 0; !is_first && std::atomic_ref(reached_[-1]).load() < key;)
    back_off(attempts++);
}

void Relay::Leg::enter(Range keys) const {
  if (*reached_ == keys.begin) return;
  await(keys.end);
  std::atomic_ref(*reached_).store(keys.begin);
}

void Relay::finish(const Leg& leg) {
  std::atomic_ref(*leg.reached_).store(Leg::kEnd);
  if (!leg.is_last) return;
  const std::scoped_lock lock(mutex_);
  leg.lane_->busy = false;
  ++leg.lane_->heads.begin;
}

}  // namespace attnc::runtime
