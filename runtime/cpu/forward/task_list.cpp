#include "runtime/cpu/forward/task_list.h"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace attnc::runtime {
namespace {

// With this many tasks each, taken largest first, threads finish close together.
constexpr int64_t kTasksPerThread = 6;

// Stripes are read so much faster that they are worth threads that finish further apart.
constexpr int64_t kStripesPerThread = 2;

// Part of a page is still a long run of memory, so its stripes need not be as wide.
constexpr int64_t kMaxPagedStripeBytes = kMaxStripeBytes / 4;
constexpr int64_t kMaxStripeRows = 128;

// One run is prefetched during another, so L2 must hold two.
constexpr int64_t kMaxRunBytes = 160 << 10;
constexpr int64_t kRunsInL2 = 6;

// Nothing prefetches a call's first run, and decode's keys are usually cold.
constexpr int64_t kMaxKeysOfDecodeRuns = 96;

// Beyond this, a sequence's splits are left to one thread each item.
constexpr int64_t kSpreadBytesPerThread = 1 << 20;

/// How many walks over keys a sequence needs for each key head.
int64_t walks_of(const Problem& problem, const Sequence& s) {
  return problem.has_indices() ? s.q_length : 1;
}

/// In multiply-adds for each key head. Below eight rows, reading the keys is what takes the time.
double cost_of(const Problem& problem, const Sequence& s) {
  const int64_t rows = problem.rows_together(s.q_length);
  const int64_t keys = std::max<int64_t>(problem.walk(s).size(), 16);
  const int64_t width = problem.signature.dim + problem.signature.value_dim;
  return rows == 0 ? 0
                   : static_cast<double>(std::max<int64_t>(rows, 8) * walks_of(problem, s)) *
                         static_cast<double>(keys * width);
}

/// How many key heads, up to `limit`, a task should take of a sequence with one item for each.
int64_t run_length(const Problem& problem, const Sequence& s, double limit) {
  const attnc_attention_args& args = problem.args;
  if (problem.has_indices()) return 1;
  const int64_t bytes =
      (problem.rows_together(s.q_length) * (row_bytes(args.q) + row_bytes(args.out))) +
      (s.kv_length * (row_bytes(args.k) + row_bytes(args.v)));
  const double most = std::min(limit, double{kMaxRunBytes} / static_cast<double>(bytes + 1));
  const int64_t heads = std::max<int64_t>(problem.extents.kv_heads, 1);
  return ceil_div(heads, ceil_div(heads, static_cast<int64_t>(std::max(most, 1.0))));
}

size_t spread_size(const Extents& largest, int64_t padded_width, int64_t threads) {
  if (threads == 1 || largest.kv_length <= Splits::kMinKeys) return 0;
  const int64_t rows = std::min(largest.q_length, Splits::kMaxQueries) * largest.group();
  const int64_t splits = std::min(ceil_div(largest.kv_length, Splits::kMinKeys), Splits::kMaxCount);
  const double all = static_cast<double>(SplitResults(nullptr, rows, padded_width).size(splits)) *
                     static_cast<double>(largest.sequences * largest.kv_heads);
  return static_cast<size_t>(std::min(all, static_cast<double>(threads * kSpreadBytesPerThread)));
}

}  // namespace

Splits::Splits(const Problem& problem, const Sequence& sequence) {
  const Range band = problem.walk(sequence);
  if (sequence.q_length > kMaxQueries || band.size() <= kMinKeys) return;
  size_ = kMinKeys *
          ceil_div(problem.has_indices() ? band.end : sequence.kv_length, kMinKeys * kMaxCount);
  // Omission pauses each time that it turns from keys to values, so it takes longer splits.
  if (problem.omits_values(sequence)) size_ = std::max<int64_t>(size_, 2 * kMinKeys);
  first_ = band.begin / size_;
  count_ = ceil_div(band.end, size_) - first_;
}

Partial SplitResults::slot(int64_t split) const {
  Arena arena(memory_ + size(split));
  return {arena, rows_, padded_width_};
}

int64_t SplitResults::arrive() const {
  return ++std::atomic_ref(*reinterpret_cast<int64_t*>(memory_));
}

int64_t TaskList::max_rows(const Selection& selection, const Extents& largest) {
  return std::max(
      std::min(largest.q_length * largest.group(), selection.largest(&abi::Blocking::item_rows)),
      std::min(largest.q_length * largest.heads, kMaxStripeRows));
}

TaskList::TaskList(Arena& arena, const Selection& selection, const Extents& largest,
                   int64_t threads)
    : selection_(selection),
      padded_width_(selection.backend.padded(selection.signature.value_dim)),
      entries_(arena.take<Entry>(largest.sequences)),
      spread_size_(spread_size(largest, padded_width_, threads)),
      spread_(arena.take<std::byte>(static_cast<int64_t>(spread_size_))) {}

int64_t TaskList::stripe_of(const Problem& problem, const Sequence& s, double limit) const {
  const attnc_attention_args& args = problem.args;
  const int64_t rows = problem.rows_together(s.q_length);
  const abi::Products& products = selection_.for_sequence(problem, s);
  if (rows == 0 || problem.has_indices() || selection_.schedule_of(products) != Schedule::kDecode ||
      !(problem.has_heads_in_tokens() || problem.has_heads_in_pages()))
    return 1;
  const int64_t block_bytes = selection_.blocking_of(products, problem, s).key_block *
                              (row_bytes(args.k) + row_bytes(args.v));
  const int64_t room = problem.has_heads_in_tokens() ? kMaxStripeBytes : kMaxPagedStripeBytes;
  const int64_t most = std::min(room / block_bytes, kMaxStripeRows / rows);
  auto stripe = static_cast<int64_t>(std::max(std::min(limit, static_cast<double>(most)), 1.0));
  while (problem.extents.kv_heads % stripe != 0) --stripe;
  return stripe;
}

SplitResults TaskList::split_results(const Entry& entry, int64_t rows, int64_t item) const {
  const int64_t tile_rows = entry.products->blocking.tile_rows;
  const int64_t tallest =
      entry.stripe * std::min(rows, ceil_div(ceil_div(rows, tile_rows), entry.items) * tile_rows);
  const size_t size = SplitResults(nullptr, tallest, padded_width_).size(entry.splits);
  return {entry.split_results + (item * size), tallest, padded_width_};
}

Executor TaskList::divide(const Problem& problem, const Executor& available) {
  const Extents& extents = problem.extents;
  double total = 0;
  for (int64_t b = 0; b < extents.sequences; ++b) total += cost_of(problem, problem.sequence(b));
  total *= static_cast<double>(extents.kv_heads);
  const Executor executor = available.for_work(total);
  const double share = total / static_cast<double>(executor.threads * kTasksPerThread);

  size_t spread_used = 0;
  task_count_ = 0;
  threads_ = executor.threads;
  for (int64_t b = 0; b < extents.sequences; ++b) {
    const Sequence s = problem.sequence(b);
    const int64_t rows = problem.rows_together(s.q_length);
    const int64_t walks = walks_of(problem, s);
    const abi::Products& products = selection_.for_sequence(problem, s);
    const abi::Blocking& blocking = products.blocking;
    const int64_t tiles = ceil_div(rows, blocking.tile_rows);
    Entry& entry = entries_[b];
    const double shares = executor.threads == 1 ? 0 : cost_of(problem, s) / share;
    const auto cut_into = [&](int64_t splits) {
      const double most_shares = static_cast<double>(splits) * kTasksPerThread / kStripesPerThread;
      return Entry{&products,
                   task_count_,
                   stripe_of(problem, s, most_shares / shares),
                   ceil_div(tiles, blocking.item_rows / blocking.tile_rows),
                   splits,
                   spread_ + spread_used};
    };
    entry = cut_into(1);

    const int64_t wanted = std::llround(shares);
    if (wanted > walks * entry.items || entry.stripe < stripe_of(problem, s, INFINITY)) {
      // Splitting the keys comes first, because every further item reads them all again.
      const Entry spread = cut_into(Splits(problem, s).count());
      const int64_t items = extents.kv_heads / spread.stripe * walks * entry.items;
      const size_t size = items * split_results(spread, rows, 0).size(spread.splits);
      if (spread.splits > 1 && size <= spread_size_ - spread_used) {
        entry = spread;
        spread_used += size;
        for (int64_t item = 0; item < items; ++item) split_results(entry, rows, item).clear();
      } else {
        entry.items = std::clamp(ceil_div(wanted, walks), entry.items, tiles);
      }
    }
    const bool is_decode = selection_.schedule_of(products) == Schedule::kDecode;
    if (entry.stripe == 1 && entry.items == 1 &&
        s.kv_length <= (is_decode ? kMaxKeysOfDecodeRuns : Splits::kMinKeys))
      entry.run = run_length(problem, s, double{kTasksPerThread} / kStripesPerThread / shares);
    task_count_ +=
        ceil_div(extents.kv_heads, entry.stripe * entry.run) * walks * entry.items * entry.splits;
  }
  return executor;
}

Task TaskList::task(const Problem& problem, int64_t index) const {
  const Entry* const entry =
      std::ranges::upper_bound(entries_, entries_ + problem.extents.sequences, index, {},
                               &Entry::first_task) -
      1;
  const Sequence s = problem.sequence(entry - entries_);
  const int64_t group = problem.extents.group();
  const int64_t rows = problem.rows_together(s.q_length);
  const abi::Products& products = *entry->products;
  const int64_t tiles = ceil_div(rows, products.blocking.tile_rows);

  const int64_t unit = (index - entry->first_task) / entry->splits;
  const int64_t walks = walks_of(problem, s);
  const int64_t kv_head = unit / entry->items / walks * entry->stripe * entry->run;
  const int64_t rows_before = unit / entry->items % walks * rows;
  // The last rows come first: under a causal mask they have the most keys.
  const int64_t item = entry->items - 1 - (unit % entry->items);
  const auto first_row = [&](int64_t i) {
    const int64_t tile = (i * (tiles / entry->items)) + std::min(i, tiles % entry->items);
    return rows_before + std::min(rows, tile * products.blocking.tile_rows);
  };
  const bool spread = entry->splits > 1;
  // A stripe is a single item, with all the rows of its key heads.
  return {
      .sequence = s,
      .products = &products,
      .heads = {kv_head * group, (kv_head + entry->stripe) * group},
      .rows = {first_row(item), first_row(item + 1) * entry->stripe},
      .run = std::min(entry->run, problem.extents.kv_heads - kv_head),
      .is_far = task_count_ > kRunsInL2 * threads_,
      .split = spread ? (index - entry->first_task) % entry->splits : -1,
      .split_results = spread ? split_results(*entry, rows, unit) : SplitResults(nullptr, 0, 0)};
}

}  // namespace attnc::runtime
