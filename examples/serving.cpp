// A server's loop: several requests share one prompt's pages, and take their steps together.
#include <attnc/attnc.hpp>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int64_t kHeads = 8;
constexpr int64_t kKeyHeads = 2;
constexpr int64_t kDim = 64;
constexpr int64_t kPages = 32;
constexpr int64_t kPrompt = 200;
constexpr int64_t kRequests = 4;

/// Stands for what a model's projections would give: [tokens, heads, dim].
struct Tokens {
  Tokens(int64_t count, int64_t heads, std::mt19937& engine)
      : count(count), heads(heads), values(count * heads * kDim) {
    std::normal_distribution<float> draw;
    for (float& value : values) value = draw(engine);
  }

  attnc_tensor as_sequence() const {
    return attnc_bshd(values.data(), ATTNC_F32, 1, count, heads, kDim);
  }
  attnc_tensor as_batch() { return attnc_bshd(values.data(), ATTNC_F32, count, 1, heads, kDim); }

  int64_t count, heads;
  std::vector<float> values;
};

}  // namespace

int main() try {
  std::mt19937 engine(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  attnc::PagedCacheConfig config;
  config.pages = kPages;
  config.page_size = 16;
  config.kv_heads = kKeyHeads;
  config.head_dim = kDim;
  config.dtype = ATTNC_Q8_0;
  attnc::PagedCache cache(config);
  const auto append = [&](attnc_sequence sequence, int64_t count) {
    cache.append(sequence, Tokens(count, kKeyHeads, engine).as_sequence(),
                 Tokens(count, kKeyHeads, engine).as_sequence());
  };

  // The prompt is stored once. A fork copies only its last page, when it first appends.
  const attnc_sequence prompt = cache.create();
  append(prompt, kPrompt);
  std::vector<attnc_sequence> running(kRequests);
  for (attnc_sequence& request : running) request = cache.fork(prompt);
  cache.release(prompt);

  attnc::Options options;
  options.arithmetic = "i8";
  bool finite = true;
  for (int step = 1; !running.empty(); ++step) {
    for (const attnc_sequence request : running) append(request, 1);
    Tokens queries(static_cast<int64_t>(running.size()), kHeads, engine);
    Tokens out = queries;
    attnc::AttentionArgs args;
    args.q = queries.as_batch();
    args.out = out.as_batch();
    cache.attention(running, args, options);
    for (const float value : out.values) finite = finite && std::isfinite(value);

    if (step % 10 != 0) continue;
    std::cout << running.size() << " requests of " << cache.length(running.back())
              << " tokens hold " << kPages - cache.free_pages() << " pages; one ends\n";
    cache.release(running.back());
    running.pop_back();
  }
  return finite && cache.free_pages() == kPages ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
