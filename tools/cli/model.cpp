#include "tools/cli/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "compiler/base/files.h"
#include "runtime/base/tensor.h"
#include "tools/cli/command.h"

namespace attnc::tools {
namespace {

/// Calls `visit(settings, type of the weights)` on every layer of every part.
template <class Visit>
void for_each_layer(model::Model& model, Visit visit) {
  for (const std::string_view part : model.parts()) {
    for (int64_t layer = 0; layer < model.layers(part); ++layer) {
      if (!model.attends(part, layer)) continue;
      const model::Settings settings = model.settings(part, layer);
      visit(settings, runtime::type_name(model.weight_type(part, layer)));
    }
  }
}

}  // namespace

std::unique_ptr<model::Model> open_model(const std::string& folder) {
  auto model = std::make_unique<model::Model>(model::Folder::on_disk(folder));
  for (const std::string& file : model->files()) compiler::protect(file, "a file of --model");
  return model;
}

ModelNeeds needs_of_model(const std::string& folder) {
  const auto model = open_model(folder);
  std::set<std::pair<int64_t, int64_t>> dims;
  std::set<std::string> types = {
      "f32"};  // A layer's queries and keys are f32 until it stores them.
  for_each_layer(*model, [&](const model::Settings& s, std::string_view type) {
    dims.emplace(s.head_dim, s.value_dim);
    if (s.rank > 0) dims.emplace(s.rank + s.shared, s.rank);
    types.emplace(type);
  });
  ModelNeeds needs = {.name = model->type(), .dtypes = {types.begin(), types.end()}};
  std::ranges::replace(needs.name, '-', '_');
  for (const auto& [dim, value_dim] : dims) {
    if (std::max(dim, value_dim) > dsl::kMaxHeadDim) {
      throw model::Refusal(folder, fmt::format("a head has dimension {}, but the limit is {}",
                                               std::max(dim, value_dim), dsl::kMaxHeadDim));
    }
    needs.head_dims.push_back(static_cast<int>(dim));
    needs.value_dims.push_back(static_cast<int>(value_dim));
  }
  return needs;
}

std::vector<Shape> shapes_of_model(const std::string& folder, int64_t tokens) {
  const auto model = open_model(folder);
  std::vector<Shape> shapes;
  for_each_layer(*model, [&](const model::Settings& s, std::string_view type) {
    const auto add = [&](const std::string& text) {
      const Shape shape = parse_shape(fmt::format("h={},dtype={},{}", s.heads, type, text));
      if (std::ranges::count(shapes, shape.text(), &Shape::text) == 0) shapes.push_back(shape);
    };
    const std::string heads = fmt::format("kvh={},d={}", s.kv_heads, s.head_dim);
    const int64_t seen = s.window > 0 ? std::min(s.window, tokens) : tokens;
    add(fmt::format("{},dv={},q={}{}", heads, s.value_dim, tokens, s.causal ? ",causal" : ""));
    if (s.rank > 0) {
      add(fmt::format("kvh=1,d={},dv={},latent,q=1,k={}", s.rank + s.shared, s.rank, seen));
    } else if (s.causal || s.cross) {
      add(fmt::format("{},q=1,k={}", heads, seen));
    }
    // A projection's speed is settled long before a prompt is, and longer ones only slow the
    // search.
    constexpr int64_t kProjectedTokens = 256;
    const std::string projected = s.rank > 0 ? fmt::format("d={}", s.head_dim) : heads;
    add(fmt::format("{},model={},q={}", projected, s.d_model, std::min(tokens, kProjectedTokens)));
    if (s.causal) add(fmt::format("{},model={},q=1", projected, s.d_model));
  });
  return shapes;
}

}  // namespace attnc::tools
