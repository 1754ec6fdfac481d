// The paged cache, against a plain model of it.
#include <map>
#include <memory>
#include <set>

#include "runtime/base/tensor.h"
#include "tests/support/allocations.h"
#include "tests/support/layers.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

using runtime::ceil_div;
using runtime::i32;
using testing::HasSubstr;
using Sequence = PagedCache::Sequence;

ATTNC_ON(Paging, ATTNC_CPUS, ATTNC_NARROW);

PagedCacheConfig config_of(int64_t pages, int64_t page_size, attnc_dtype type = ATTNC_F32,
                           int64_t window = -1) {
  PagedCacheConfig config;
  config.pages = pages;
  config.page_size = page_size;
  config.kv_heads = 2;
  config.head_dim = 32;
  config.dtype = type;
  if (window < 0) return config;
  config.has_window = 1;
  config.window_left = window;
  return config;
}

std::string message_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

/// Each sequence has its own copy of its tokens. Its pages are shared pointers to nothing, which
/// count themselves.
class Model {
 public:
  struct Held {
    std::vector<int64_t> tokens;
    std::vector<std::shared_ptr<int>> pages;
  };

  explicit Model(const PagedCacheConfig& config) : config_(config) {}

  int64_t free_pages() const {
    std::set<const int*> used = {nullptr};
    for (const auto& [name, each] : held) {
      for (const auto& page : each.pages) used.insert(page.get());
    }
    return config_.pages + 1 - std::ssize(used);
  }

  /// These return whether the call is valid, and otherwise change nothing.
  bool append(Sequence name, int64_t first, int64_t count) {
    if (count == 0) return true;
    Held& s = held[name];
    const int64_t length = std::ssize(s.tokens);
    const bool shared = length % config_.page_size != 0 && s.pages.back().use_count() > 1;
    const Held before = s;
    std::fill_n(s.pages.begin(), first_seen(length) / config_.page_size, nullptr);
    if (shared) s.pages.pop_back();
    for (int64_t n = 0; n < count; ++n) s.tokens.push_back(first + n);
    while (std::ssize(s.pages) * config_.page_size < length + count)
      s.pages.push_back(std::make_shared<int>());
    if (free_pages() >= 0) return true;
    s = before;
    return false;
  }
  bool truncate(Sequence name, int64_t length) {
    Held& s = held[name];
    if (length > 0 && !has_keys_from(s, first_seen(length))) return false;
    s.tokens.resize(length);
    s.pages.resize(ceil_div(length, config_.page_size));
    return true;
  }

  int64_t first_seen(int64_t position) const {
    return config_.has_window ? std::max<int64_t>(position - config_.window_left, 0) : 0;
  }
  bool has_keys_from(const Held& s, int64_t key) const {
    return key >= std::ranges::count(s.pages, nullptr) * config_.page_size;
  }

  std::map<Sequence, Held> held;

 private:
  PagedCacheConfig config_;
};

/// One random history of a cache and its model.
class History {
 public:
  History(Memory& m, const Options& options)
      : m_(m),
        options_(options),
        config_(draw_config(m)),
        cache_(config_, options),
        model_(config_) {
    const attnc_dtype input = runtime::is_float(config_.dtype) ? config_.dtype : ATTNC_F32;
    keys_ =
        m.normal(input, {1, 2, kTokens, config_.head_dim}, m.pick({Layout::bhsd, Layout::bshd}));
    values_ = config_.latent ? slice(keys_, 3, 0, config_.value_dim)
                             : m.normal(input, {1, 2, kTokens, config_.value_dim});
  }

  void step() {
    const int64_t kind = model_.held.empty() ? 0 : m_.pick(0, 11);
    const Sequence name = kind == 0 ? 0 : any_sequence();
    if (kind == 0) {
      model_.held[cache_.create()];
    } else if (kind <= 5) {
      append(name);
    } else if (kind <= 7) {
      model_.held[cache_.fork(name)] = model_.held[name];
    } else if (kind == 8) {
      const int64_t length = m_.pick(0, cache_.length(name));
      EXPECT_EQ(message_of([&] { cache_.truncate(name, length); }).empty(),
                model_.truncate(name, length));
    } else if (kind == 9) {
      attend();
    } else {
      release(name);
    }
    ASSERT_EQ(cache_.free_pages(), model_.free_pages());
    for (const auto& [each, held] : model_.held) ASSERT_EQ(cache_.length(each), held.tokens.size());
  }

  void finish() {
    while (!model_.held.empty()) release(any_sequence());
    EXPECT_EQ(cache_.free_pages(), config_.pages);
  }

  int64_t refusals = 0;

 private:
  static constexpr int64_t kTokens = 300;

  static PagedCacheConfig draw_config(Memory& m) {
    const int64_t page_size = m.pick({1, 4, 16, 64});
    PagedCacheConfig config =
        config_of(m.pick(2, 8) + (100 / page_size), page_size,
                  m.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8, ATTNC_Q8_0, ATTNC_Q4_0}),
                  m.pick({-1, -1, 0, 7, 40}));
    config.head_dim = m.pick({32, 64});
    config.value_dim = m.pick({int64_t{32}, config.head_dim});
    config.latent = m.chance(0.25) ? 1 : 0;
    return config;
  }

  Sequence any_sequence() {
    return std::next(model_.held.begin(), m_.pick(0, std::ssize(model_.held) - 1))->first;
  }

  void append(Sequence name) {
    const int64_t count = m_.pick({0, 1, 1, 2, 17, 45});
    const int64_t first = m_.pick(0, kTokens - count);
    const attnc_tensor v = config_.latent ? attnc_tensor{} : slice(values_, 2, first, count);
    const std::string message =
        message_of([&] { cache_.append(name, slice(keys_, 2, first, count), v); });
    if (model_.append(name, first, count)) {
      EXPECT_EQ(message, "");
    } else {
      EXPECT_THAT(message, HasSubstr("the cache is full"));
      ++refusals;
    }
  }

  void release(Sequence name) {
    cache_.release(name);
    model_.held.erase(name);
    EXPECT_THAT(message_of([&] { cache_.length(name); }), HasSubstr("it was released"));
  }

  /// Returns some tokens of `from` in one plain tensor of the cache's type, and its scales.
  std::pair<attnc_tensor, attnc_tensor> plain(Memory& m, const attnc_tensor& from,
                                              const std::vector<int64_t>& tokens) const {
    QuantizeArgs args;
    args.x = m.poisoned(from.dtype, {1, 2, std::ssize(tokens), from.shape[3]});
    for_each_index(runtime::shape_like(args.x, 1).data(),
                   [&](int64_t, int64_t h, int64_t j, int64_t) {
                     std::copy_n(runtime::row_of(from, 0, h, tokens[j]), runtime::row_bytes(from),
                                 runtime::row_of(args.x, 0, h, j));
                   });
    if (from.dtype == config_.dtype) return {args.x, {}};
    args.out = m.poisoned(config_.dtype, runtime::shape_of(args.x));
    if (config_.dtype == ATTNC_I8)
      args.scales = m.poisoned(ATTNC_F32, runtime::shape_like(args.x, 1));
    quantize(args, options_);
    return {args.out, args.scales};
  }

  /// Prefill and decode in one ragged call must give the bits that plain tensors do.
  void attend() {
    Memory m(m_.random()());
    std::vector<Sequence> names;
    std::vector<int64_t> tokens;
    std::vector<int32_t> q_starts = {0};
    std::vector<int32_t> kv_starts = {0};
    bool has_keys = true;
    for (int64_t b = m.pick(1, 4); b > 0; --b) {
      const Model::Held& held = model_.held[names.emplace_back(any_sequence())];
      const int64_t length = std::ssize(held.tokens);
      const int64_t queries = std::min<int64_t>(m.pick({0, 1, 1, 1, 2, 20}), length);
      has_keys = has_keys &&
                 (queries == 0 || model_.has_keys_from(held, model_.first_seen(length - queries)));
      tokens.insert(tokens.end(), held.tokens.begin(), held.tokens.end());
      q_starts.push_back(q_starts.back() + i32(queries));
      kv_starts.push_back(i32(tokens.size()));
    }
    AttentionArgs args = make_args(m, {.heads = 4,
                                       .q = q_starts.back(),
                                       .kv = 0,
                                       .dim = config_.head_dim,
                                       .value_dim = config_.value_dim});
    args.k = args.v = {};
    args.causal = 1;
    args.q_starts = q_starts.data();
    const std::string message = message_of([&] { cache_.attention(names, args, options_); });
    if (!has_keys) {
      EXPECT_THAT(message, HasSubstr("the window has freed"));
      return;
    }
    ASSERT_EQ(message, "");
    const std::vector<double> paged = values_of(args.out);

    std::tie(args.k, args.k_scales) = plain(m, keys_, tokens);
    std::tie(args.v, args.v_scales) = plain(m, config_.latent ? keys_ : values_, tokens);
    args.v.shape[3] = config_.value_dim;
    args.sequences = std::ssize(names);
    args.kv_starts = kv_starts.data();
    args.has_window = config_.has_window;
    args.window_left = config_.window_left;
    fill(args.out, kNaN);
    run(args, options_);
    EXPECT_EQ(paged, values_of(args.out));
  }

  Memory& m_;
  const Options& options_;
  PagedCacheConfig config_;
  PagedCache cache_;
  Model model_;
  attnc_tensor keys_{}, values_{};
};

TEST_P(Paging, RandomHistoriesMatchAPlainModelAndLoseNoPage) {
  int64_t refusals = 0;
  for (uint32_t seed = 0; seed < seeds(60); ++seed) {
    SCOPED_TRACE(seed);
    memory = Memory(seed);
    History history(memory, options);
    for (int step = 0; step < 250 && !HasFailure(); ++step) history.step();
    history.finish();
    refusals += history.refusals;
  }
  EXPECT_GT(refusals, 0) << "no history filled its cache";
}

TEST_P(Paging, AWindowRunsForEverInAFewPagesAndNeverSeesAnothersTokens) {
  PagedCache cache(config_of(7, 2, ATTNC_F32, 5), options);
  AttentionArgs whole = make_args(memory, {.heads = 2, .q = 200, .dim = 32});
  whole.causal = whole.has_window = 1;
  whole.window_left = 5;
  const attnc_tensor poison = memory.poisoned(ATTNC_F32, {1, 2, 6, 32});
  const Sequence sequence = cache.create();
  for (int64_t token = 0; token < 200; ++token) {
    cache.append(sequence, slice(whole.k, 2, token, 1), slice(whole.v, 2, token, 1));
    const Sequence other = cache.create();
    cache.append(other, poison, poison);
    AttentionArgs step;
    step.q = slice(whole.q, 2, token, 1);
    step.out = slice(whole.out, 2, token, 1);
    step.causal = 1;
    cache.attention({sequence}, step, options);
    cache.release(other);
  }
  EXPECT_LE(reference::compare(whole).output.relative(), bound(ATTNC_F32));
}

TEST_P(Paging, ALayerGivesTheBitsOfItsOwnCache) {
  for (const attnc_dtype stored : {ATTNC_F32, ATTNC_BF16, ATTNC_I8, ATTNC_Q8_0, ATTNC_Q4_0}) {
    LayerConfig config = make_config(memory, 64, 4, 2, 32);
    config.rotary = ATTNC_ROTARY_HALVES;
    const Layer layer(config, options);
    Cache own(layer, 2, 40, stored);
    PagedCache cache(config_of(20, 4, stored), options);
    const std::array sequences = {cache.create(), cache.create()};
    for (const int64_t length : {21, 1, 1, 3}) {
      LayerArgs args = make_call(memory, config, 2, length);
      const attnc_tensor y = attnc_bhsd(args.y, ATTNC_F32, 1, 2, length, 64);
      args.cache = own.get();
      layer.run(args);
      const std::vector<double> expected = values_of(y);
      fill(y, kNaN);
      args.cache = nullptr;
      args.paged_cache = cache.get();
      args.sequences = sequences.data();
      Workspace workspace = layer.workspace(args);
      layer.run(args, workspace);
      ASSERT_EQ(values_of(y), expected);
    }
    EXPECT_EQ(cache.length(sequences[1]), 26);
    EXPECT_EQ(cache.free_pages(), 6);
  }
}

class Pages : public testing::Test {
 protected:
  void append(Sequence sequence, int64_t tokens) {
    cache.append(sequence, slice(k, 2, 0, tokens), slice(k, 2, 0, tokens));
  }

  Memory memory;
  PagedCache cache{config_of(3, 4)};
  attnc_tensor k = memory.normal(ATTNC_F32, {1, 2, 20, 32});
  LayerConfig config = make_config(memory, 64, 4, 2, 32);
};

TEST_F(Pages, ALayerCountsTheCopiesThatItsWholeBatchNeeds) {
  const Sequence a = cache.create();
  append(a, 5);
  const std::array sequences = {a, cache.fork(a), cache.fork(a)};
  LayerArgs args = make_call(memory, config, 3, 1);
  args.paged_cache = cache.get();
  args.sequences = sequences.data();
  const Layer layer(config);
  EXPECT_THAT(message_of([&] { layer.run(args); }), HasSubstr("need 2 more pages, but 1 of 3"));
  EXPECT_EQ(cache.free_pages(), 1);
  EXPECT_EQ(cache.length(a), 5);

  // The last holder of a page need not copy it.
  cache.release(sequences[2]);
  args.batch = 2;
  layer.run(args);
  EXPECT_EQ(cache.free_pages(), 0);
  const std::array twice = {a, a};
  args.sequences = twice.data();
  EXPECT_THAT(message_of([&] { layer.run(args); }), HasSubstr("listed twice"));
}

TEST_F(Pages, ALayerThatFailsOrIsInterruptedAddsNothing) {
  const Sequence a = cache.create();
  append(a, 3);
  Options options;
  options.interrupt.should_stop = [](void*) { return 1; };
  LayerArgs args = make_call(memory, config, 1, 6);
  args.paged_cache = cache.get();
  args.sequences = &a;
  EXPECT_THAT(message_of([&] { Layer(config, options).run(args); }), HasSubstr("interrupted"));
  args.mask = memory.normal(ATTNC_F32, {1, 1, 6, 8});
  EXPECT_THAT(message_of([&] { Layer(config).run(args); }), HasSubstr("has 6 queries and 9 keys"));
  EXPECT_THAT(message_of([&] { Layer(make_config(memory, 64, 4, 4, 32)).run(args); }),
              HasSubstr("the paged cache has 2 key heads"));
  EXPECT_EQ(cache.length(a), 3);
  EXPECT_EQ(cache.free_pages(), 2);
}

// With 9 pages the call keeps what it frees until its end. With 5 it needs that, and completes.
TEST_F(Pages, AnInterruptedLayerKeepsTheWindowsPagesAndTheSharedOnes) {
  config.has_window = 1;
  config.window_left = 4;
  Options stopping;
  int64_t questions_left = 0;
  stopping.interrupt = {[](void* left) -> int32_t { return --*static_cast<int64_t*>(left) < 0; },
                        &questions_left};
  const Layer layer(config, stopping);
  LayerArgs args = make_call(memory, config, 2, 5);
  AttentionArgs look = make_args(memory, {.batch = 2, .heads = 2, .dim = 32});
  look.k = look.v = {};
  for (const int64_t pages : {9, 5}) {
    cache = PagedCache(config_of(pages, 4, ATTNC_F32, 4));
    const Sequence a = cache.create();
    append(a, 14);
    const std::vector sequences = {a, cache.fork(a)};
    cache.truncate(sequences[1], 13);
    const auto state = [&] {
      cache.attention(sequences, look);
      return std::tuple(values_of(look.out), cache.free_pages(), cache.length(a));
    };
    const auto before = state();
    args.paged_cache = cache.get();
    args.sequences = sequences.data();
    args.length = pages == 9 ? 4 : 3;
    int64_t interruptions = 0;
    for (questions_left = 0; attnc_layer_run(layer.get(), &args, nullptr, 0) != ATTNC_OK;
         questions_left = ++interruptions) {
      ASSERT_THAT(attnc_last_error(), HasSubstr("interrupted"));
      ASSERT_EQ(state(), before) << interruptions;
    }
    EXPECT_EQ(interruptions > 0, pages == 9);
    EXPECT_EQ(cache.length(a), 14 + args.length);
    for (const Sequence each : sequences) cache.release(each);
    EXPECT_EQ(cache.free_pages(), pages);
  }
}

// A table with an entry for each token would take 4 bytes for each.
TEST_F(Pages, AWindowsMemoryDoesNotGrowWithItsHistory) {
  config.has_window = 1;
  config.window_left = 7;
  const Layer layer(config);
  cache = PagedCache(config_of(64, 1, ATTNC_F32, 7));
  const Sequence a = cache.create();
  AttentionArgs look = make_args(memory, {.heads = 2, .dim = 32});
  look.k = look.v = {};
  LayerArgs args = make_call(memory, config, 1, 1);
  args.paged_cache = cache.get();
  const auto bytes_of_a_step_at = [&](int64_t length) {
    while (cache.length(a) < length) append(a, 16);
    const int64_t before = allocations().bytes;
    const Sequence fork = cache.fork(a);
    args.sequences = &fork;
    layer.run(args);
    cache.attention({fork}, look);
    cache.release(fork);
    return allocations().bytes - before;
  };
  bytes_of_a_step_at(2'000);
  const int64_t early = bytes_of_a_step_at(2'000);
  EXPECT_LE(bytes_of_a_step_at(4'000), early);
}

TEST_F(Pages, EntriesOfATableBeforeTheWindowAreNotRead) {
  AttentionArgs args = make_args(memory, {.q = 3, .kv = 8});
  std::vector<int32_t> table(12, 0);
  args.page_table = table.data();
  args.pages_per_sequence = 12;
  args.kv_lengths = memory.copy<int32_t>({96});
  args.has_window = 1;
  args.window_left = 14;
  std::fill_n(table.begin(), 8, -1);
  run(args, {});
  EXPECT_LE(reference::compare(args).output.relative(), 1e-5);
  table[8] = -1;
  EXPECT_THAT(error_of(attnc_attention(&args, nullptr)), HasSubstr("page_table[0][8] is -1"));
}

TEST_F(Pages, AFailedAllocationChangesNothing) {
  const Sequence a = cache.create();
  append(a, 2);
  const Sequence b = cache.fork(a);
  for (int64_t failing = 0; cache.length(b) == 2; ++failing) {
    EXPECT_EQ(cache.free_pages(), 2);
    const attnc_tensor more = slice(k, 2, 0, 5);
    allocations().failing = allocations().count + failing;
    const attnc_status status = attnc_sequence_append(cache.get(), b, &more, &more);
    allocations().failing = -1;
    ASSERT_EQ(status, cache.length(b) == 2 ? ATTNC_OUT_OF_MEMORY : ATTNC_OK);
  }
  EXPECT_EQ(cache.free_pages(), 0);
}

TEST_F(Pages, BadCallsAreRefused) {
  const Sequence a = cache.create();
  PagedCache other(config_of(3, 4, ATTNC_F32, 2));
  const Sequence foreign = other.create();
  EXPECT_THAT(message_of([&] { append(foreign, 1); }), HasSubstr("another cache's"));
  EXPECT_THAT(message_of([&] { cache.append(a, k); }), HasSubstr("v is absent"));
  EXPECT_THAT(message_of([&] { cache.append(a, k, slice(k, 2, 0, 3)); }), HasSubstr("v has shape"));
  EXPECT_THAT(message_of([&] { cache.truncate(a, 1); }), HasSubstr("has 0 tokens"));

  AttentionArgs args = make_args(memory, {.heads = 2, .dim = 32});
  EXPECT_THAT(message_of([&] { cache.attention({a}, args); }), HasSubstr("the cache has them"));
  args.k = args.v = {};
  EXPECT_THAT(message_of([&] { cache.attention({a, a}, args); }),
              HasSubstr("2 sequences are listed"));
  args.has_window = 1;
  args.window_left = 3;
  EXPECT_THAT(message_of([&] { other.attention({foreign}, args); }),
              HasSubstr("keeps only 2 keys"));
  cache.release(a);
  EXPECT_THAT(message_of([&] { cache.release(a); }), HasSubstr("it was released"));
  EXPECT_THAT(message_of([&] { cache.fork(a); }), HasSubstr("it was released"));

  const auto refusal = [](const PagedCacheConfig& bad) {
    return message_of([&] { const PagedCache made(bad); });
  };
  EXPECT_THAT(refusal(config_of(3, 12)), HasSubstr("a power of two"));
  EXPECT_THAT(refusal(config_of(0, 16)), HasSubstr("pages is 0"));
  EXPECT_THAT(refusal(config_of(INT64_MAX, 16)), HasSubstr("pages is"));
  EXPECT_THAT(refusal(config_of(3, 16, ATTNC_BOOL)), HasSubstr("the cache is bool"));
}

}  // namespace
}  // namespace attnc::test
