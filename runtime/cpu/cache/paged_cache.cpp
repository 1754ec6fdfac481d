#include "runtime/cpu/cache/paged_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/base/error.h"
#include "runtime/cpu/forward/plan.h"

namespace attnc::runtime {
namespace {

attnc_paged_cache_config checked_config(attnc_paged_cache_config c) {
  const auto check = [](std::string_view name, int64_t value, int64_t most) {
    require(value >= 1 && value <= most, "{} is {}; it must be from 1 to {}", name, value, most);
  };
  if (c.value_dim == 0) c.value_dim = c.head_dim;
  check("page_size", c.page_size, kMaxExtent / 2);
  require(std::has_single_bit(static_cast<uint64_t>(c.page_size)),
          "page_size is {}; it must be a power of two", c.page_size);
  check("pages", c.pages, (kMaxExtent / c.page_size) - 1);
  check("kv_heads", c.kv_heads, kMaxHeads);
  check("head_dim", c.head_dim, kMaxHeadDim);
  check("value_dim", c.value_dim, c.latent ? c.head_dim : kMaxHeadDim);
  check_window(c.has_window != 0, c.window_left, c.window_right);
  return c;
}

/// Scattered pages would each miss the TLB. This is only advice, so a refusal does not matter.
void ask_for_huge_pages(std::span<std::byte> memory) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t skip = -reinterpret_cast<uintptr_t>(memory.data()) % kHugePage;
  if (memory.size() < skip + kHugePage) return;
  madvise(memory.data() + skip, (memory.size() - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void check_tokens(const attnc_tensor& t, std::string_view name, const Shape& shape) {
  require(is_float(t.dtype), "{} is {}, but it must be f32, f16 or bf16", name, type_name(t.dtype));
  check_input(t, name, t.dtype, shape);
}

}  // namespace

// One more page holds zeros, and stands in the table for those that a sequence lacks. Kernels read
// whole vectors of keys, so they may read a few that the window hides.
PagedCache::PagedCache(const Backend& backend, const attnc_paged_cache_config& config)
    : backend_(backend),
      config_(checked_config(config)),
      storage_(*backend.library,
               {config_.dtype, config_.pages + 1, config_.kv_heads, config_.page_size,
                config_.head_dim, config_.value_dim, config_.latent != 0}),
      pool_(config_.pages, config_.page_size, config_.has_window ? config_.window_left : -1) {
  // An append may write to pages that its window has just freed, so it cannot stop half way.
  backend_.executor.interrupt = {};
  storage_.for_each_tensor([&](const attnc_tensor& t) {
    for (int64_t head = 0; head < config_.kv_heads; ++head)
      zero_rows(t, config_.pages, head, {0, config_.page_size});
  });
  ask_for_huge_pages(storage_.bytes());
}

void PagedCache::append(attnc_sequence sequence, const attnc_tensor& k, const attnc_tensor& v) {
  const int64_t tokens = k.shape[kRow];
  check_tokens(k, "k", {1, config_.kv_heads, tokens, config_.head_dim});
  if (config_.latent) {
    require(!is_present(v), "v is given, but a latent cache takes its values from k");
  } else {
    check_tokens(v, "v", {1, config_.kv_heads, tokens, config_.value_dim});
  }
  select({&sequence, 1});
  reserve({1, tokens});
  const int64_t widest = std::max(config_.head_dim, config_.value_dim);
  const ConverterTeam team(backend_, widest,
                           static_cast<double>(2 * tokens * config_.kv_heads * widest));
  fill([&] {
    if (awaits_centres(0))
      team.share(
          1, [&](const Converter& converter, int64_t) { centre(converter, 0, k, {0, tokens}); });
    team.share(tokens, [&](const Converter& converter, int64_t token) {
      store(converter, k, v, token, 0, first_new(0) + token);
    });
  });
}

void PagedCache::attention(const Backend& backend, std::span<const attnc_sequence> sequences,
                           attnc_attention_args args) {
  require(!is_present(args.k) && !is_present(args.v) && !is_present(args.k_scales) &&
              !is_present(args.v_scales) && !args.page_table && args.pages_per_sequence == 0 &&
              !args.kv_lengths && !args.kv_starts,
          "keys, values, their scales, pages, lengths or starts are given, but the cache has them");
  if (args.q_starts && args.sequences == 0) args.sequences = std::ssize(sequences);
  const int64_t batch = args.q_starts ? args.sequences : args.q.shape[kBatch];
  require(batch == std::ssize(sequences), "{} sequences are listed, but q has a batch of {}",
          sequences.size(), batch);
  select(sequences);
  attach(args, {0, config_.kv_heads});
  Problem problem(args);
  problem.start_pages_at(first_pages());
  problem.centre_keys(*this, 0);
  const Plan plan(backend, problem);
  check_starts(args.q_starts, "q_starts", batch, args.q.shape[kRow]);
  check_keys_are_there(problem);
  if (workspace_size_ < plan.workspace_size()) {
    workspace_ = allocate(plan.workspace_size());
    workspace_size_ = plan.workspace_size();
  }
  plan.check_and_run(problem, workspace_.get(), workspace_size_);
}

void PagedCache::check_keys_are_there(const Problem& problem) const {
  for (int64_t b = 0; b < std::ssize(batch_); ++b) {
    const Sequence s = problem.sequence(b);
    const int64_t first_kept = batch_[b].holder->freed * config_.page_size;
    require(s.q_length == 0 || problem.band(s).begin >= first_kept,
            "a query of batch entry {} would see key {}, but the window has freed the first {}; "
            "attend to each append's tokens before the next",
            b, problem.band(s).begin, first_kept);
  }
}

void PagedCache::select(std::span<const attnc_sequence> sequences) {
  batch_.clear();
  for (const attnc_sequence name : sequences) {
    PagePool::Holder& holder = pool_.find(name);
    batch_.push_back({&holder, holder.length});
  }
}

void PagedCache::reserve(const NewTokens& tokens) {
  sorted_.clear();
  for (int64_t b = 0; b < tokens.batch; ++b) {
    sorted_.push_back(batch_[b].holder);
    if (awaits_centres(b)) centres_of(b).reserve(storage_.centre_size());
    batch_[b].length = first_new(b) + tokens.of(b).size();
    require(batch_[b].length <= capacity(), "a sequence may have at most {} tokens", capacity());
  }
  std::ranges::sort(sorted_);
  require(std::ranges::adjacent_find(sorted_) == sorted_.end(),
          "a sequence is listed twice, but each entry of the batch is appended to its own");
  pool_.check_room(batch_);
}

void PagedCache::tabulate() {
  const int64_t page_size = config_.page_size;
  // No list is ever empty, since a null pointer would say that there is none.
  lengths_.assign(batch_.size() + 1, 0);
  first_pages_.assign(batch_.size() + 1, 0);
  table_width_ = 0;
  for (size_t b = 0; b < batch_.size(); ++b) {
    lengths_[b] = i32(batch_[b].length);
    first_pages_[b] = i32(Problem::first_page_read(batch_[b].holder->freed * page_size, page_size));
    table_width_ = std::max(table_width_, ceil_div(lengths_[b], page_size) - first_pages_[b]);
  }
  table_.assign((batch_.size() * table_width_) + 1, i32(config_.pages));
  for (size_t b = 0; b < batch_.size(); ++b) {
    const PagePool::Holder& holder = *batch_[b].holder;
    std::ranges::copy(holder.pages, &table_[(b * table_width_) + holder.freed - first_pages_[b]]);
  }
}

void PagedCache::attach(attnc_attention_args& args, Range heads) {
  tabulate();
  storage_.attach(args, heads);
  args.page_table = table_.data();
  args.pages_per_sequence = table_width_;
  args.kv_lengths = lengths_.data();
  if (!config_.has_window) return;
  if (!args.has_window) {
    check_window(false, args.window_left, args.window_right);
    args.has_window = 1;
    args.window_left = config_.window_left;
    args.window_right = config_.window_right;
  }
  require(
      config_.window_left < 0 || (args.window_left >= 0 && args.window_left <= config_.window_left),
      "the window's left side is {}, but the cache keeps only {} keys before a query",
      args.window_left, config_.window_left);
}

Place PagedCache::place_of(int64_t b, int64_t position) const {
  const PagePool::Holder& holder = *batch_[b].holder;
  return {holder.pages[(position / config_.page_size) - holder.freed],
          position % config_.page_size};
}

void PagedCache::claim() {
  pool_.grow(batch_, [&](int32_t from, int32_t to, int64_t tokens) {
    storage_.for_each_tensor([&](const attnc_tensor& t) {
      for (int64_t head = 0; head < config_.kv_heads; ++head)
        std::memcpy(row_of(t, to, head, 0), row_of(t, from, head, 0), tokens * row_bytes(t));
    });
  });
}

}  // namespace attnc::runtime
