// A Llama-style layer with a cache: one call for the prompt, and then one for each token.
#include <algorithm>
#include <attnc/attnc.hpp>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int64_t kModel = 512;
constexpr int64_t kHeads = 8;
constexpr int64_t kKeyHeads = 2;
constexpr int64_t kQkvRows = (kHeads + (2 * kKeyHeads)) * (kModel / kHeads);
constexpr int64_t kPrompt = 100;
constexpr int64_t kTotal = 128;

std::vector<float> random_values(int64_t count, float deviation) {
  std::mt19937 engine(count);
  std::normal_distribution<float> draw(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = draw(engine);
  return values;
}

}  // namespace

int main() try {
  const std::vector<float> qkv = random_values(kQkvRows * kModel, 0.04f);
  const std::vector<float> proj = random_values(kModel * kModel, 0.04f);
  const std::vector<float> x = random_values(kTotal * kModel, 1);

  attnc::LayerConfig config;
  config.heads = kHeads;
  config.kv_heads = kKeyHeads;
  config.rotary = ATTNC_ROTARY_HALVES;
  config.qkv_weight = attnc_dense(qkv.data(), ATTNC_F32, kQkvRows, kModel);
  config.proj_weight = attnc_dense(proj.data(), ATTNC_F32, kModel, kModel);
  const attnc::Layer layer(config);
  attnc::Cache cache(layer, /*batch=*/1, /*capacity=*/kTotal, ATTNC_F16);

  std::vector<float> stepped(x.size());
  attnc::LayerArgs args;
  args.x = x.data();
  args.y = stepped.data();
  args.batch = 1;
  args.length = kPrompt;
  args.cache = cache.get();
  attnc::Workspace workspace = layer.workspace(args);  // enough for the steps too
  layer.run(args, workspace);

  args.length = 1;
  for (int64_t token = kPrompt; token < kTotal; ++token) {
    args.x = &x[token * kModel];
    args.y = &stepped[token * kModel];
    layer.run(args, workspace);
  }

  std::vector<float> whole(x.size());
  args.x = x.data();
  args.y = whole.data();
  args.length = kTotal;
  args.cache = nullptr;
  layer.run(args);

  float difference = 0;
  for (size_t i = 0; i < whole.size(); ++i)
    difference = std::max(difference, std::abs(whole[i] - stepped[i]));
  std::cout << layer.describe() << '\n'
            << cache.length(0) << " tokens cached in f16; at most " << difference
            << " from one uncached call\n";
  return difference < 0.01 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
