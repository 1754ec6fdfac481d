#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "compiler/base/files.h"
#include "runtime/base/error.h"
#include "runtime/cpu/inspect/tile_census.h"
#include "tools/cli/command.h"
#include "tools/cli/mask_picture.h"
#include "tools/cli/options.h"
#include "tools/measure/loaded_library.h"
#include "tools/measure/workload_parts.h"

namespace attnc::tools {
namespace {

using runtime::TileCensus;

struct ExplainFlags {
  std::string spec, output;
  std::vector<std::string> params;
  std::vector<Shape> shapes;
  bool json = false;
};

struct Counts {
  void add(const TileCensus::Entry& tile) {
    int64_t seen = 0;
    for (int64_t r = 0; r < tile.rows.count; ++r) seen += tile.visible(r, tile.keys);
    pairs += static_cast<double>(tile.rows.count * tile.keys.size());
    visible += static_cast<double>(seen);
    computed += static_cast<double>(tile.computed);
    tiles += 1;
    by_visibility.at(tile.visibility) += 1;
    missed += seen == 0 && tile.computed > 0 ? 1 : 0;
  }

  double pairs = 0, visible = 0, computed = 0;
  double tiles = 0, missed = 0;
  std::array<double, 3> by_visibility{};
};

/// The arguments of a shape, whose tensors have no data.
AttentionArgs args_of(const Shape& s, const ParamValues& params) {
  AttentionArgs args;
  const auto cache = [&](dsl::DType type, int64_t dim) {
    return attnc_bhsd(nullptr, api_type(type), s.batch, s.kv_heads, s.kv_length, dim);
  };
  args.q = attnc_bhsd(nullptr, api_type(s.dtype), s.batch, s.heads, s.q_length, s.dim);
  args.out = attnc_bhsd(nullptr, api_type(s.dtype), s.batch, s.heads, s.q_length, s.value_dim);
  args.k = cache(s.cache_dtype, s.dim);
  args.v = cache(s.cache_dtype, s.value_dim);
  if (s.cache_dtype == dsl::DType::i8) args.k_scales = args.v_scales = cache(dsl::DType::f32, 1);
  args.causal = s.causal ? 1 : 0;
  params.block().attach(args);
  return args;
}

struct Explanation {
  std::string kernel;
  abi::Blocking blocking{};
  Counts counts;
  bool sampled = false;
  MaskPicture small, large;
};

/// Takes evenly spaced rows of tiles, and all of them unless that would take over a few seconds.
void count_tiles(TileCensus& census, const Shape& s, Explanation& result) {
  constexpr int64_t kMostPairs = int64_t{1} << 30;
  constexpr int64_t kFewestStrips = 512;
  const int64_t most =
      std::max(kMostPairs / census.blocking().tile_rows / s.kv_length, kFewestStrips);
  const int64_t strips = census.strips();
  const auto sample = [&](int64_t count,
                          const std::function<void(const TileCensus::Entry&)>& visit) {
    const int64_t step = (count - 1) / most | 1;
    for (int64_t n = step / 2; n < count; n += step)
      census.visit(n / strips / s.kv_heads, n / strips % s.kv_heads, n % strips, visit);
    return step > 1;
  };
  result.sampled =
      sample(s.batch * s.kv_heads * strips, [&](const auto& tile) { result.counts.add(tile); });
  sample(strips, [&](const auto& tile) {
    result.small.add(tile);
    result.large.add(tile);
  });
}

Explanation analyse(const Shape& s, const LoadedLibrary& library, const ParamValues& params) {
  Explanation result = {.small = {s.q_length, s.kv_length, 32, 64},
                        .large = {s.q_length, s.kv_length, 256, 256}};
  const AttentionArgs args = args_of(s, params);
  const Options options = library.options(1, s.arithmetic);
  result.kernel = Plan(args, options).describe();
  check(runtime::guarded([&] {
    const runtime::Problem problem(args);
    problem.check_params(library.table());
    const runtime::Selection forward(runtime::Backend(&options), problem.signature);
    const runtime::Selection selection = s.backward ? forward.for_backward() : forward;
    TileCensus census(selection, problem);
    result.blocking = census.blocking();
    count_tiles(census, s, result);
  }));
  return result;
}

std::vector<std::string> notes_on(const Explanation& e, const dsl::Spec& spec) {
  const auto reads_score = [](const dsl::Expression& expression) {
    return std::ranges::count(expression, dsl::Op::score, &dsl::Node::op) > 0;
  };
  std::vector<std::string> notes;
  const Counts& c = e.counts;
  if (reads_score(spec.mask)) {
    notes.emplace_back(
        "The mask reads s, and the analysis cannot skip what that hides. These figures are for s = "
        "0.");
  }
  if (c.missed > 0) {
    notes.push_back(fmt::format(
        "The analysis cannot skip {:.1f}% of the tiles, although they are wholly hidden. It bounds "
        "each operation of the mask alone, so write the mask in terms that change slowly with q "
        "and k{}.",
        100 * c.missed / c.tiles,
        spec.minus_inf_hides ? ", and hide keys there, not in the score" : ""));
  } else if (c.computed > 1.5 * c.visible && c.computed > 0.1 * c.pairs) {
    notes.emplace_back(
        "The analysis cannot skip much of what is hidden, because it lies among visible keys.");
  }
  if (e.sampled) notes.emplace_back("The figures come from a sample of the rows.");
  return notes;
}

void explain(const ExplainFlags& a) {
  const Shape& shape = a.shapes.front();
  if (a.shapes.size() > 1 || shape.d_model != 0 || shape.chosen != 0)
    throw CLI::ValidationError("--shape", "explain takes one shape, without model or chosen");
  const LoadedLibrary library = LoadedLibrary::open(a.spec);
  const ParamValues params(library.table(), a.params);
  const Explanation e = analyse(shape, library, params);
  const Counts& c = e.counts;
  const std::vector<std::string> notes = notes_on(e, library.spec());
  const auto share = [&](abi::Visibility kind) { return c.by_visibility.at(kind) / c.tiles; };
  if (!a.output.empty()) {
    // A library's name is an identifier, so it needs no escaping.
    compiler::write_atomically(
        a.output,
        {e.large.svg(fmt::format(
            "{}: {:.1f}% of pairs are visible, and {:.1f}% of tiles are skipped",
            library.table().name, 100 * c.visible / c.pairs, 100 * share(abi::kHidden)))});
  }
  if (a.json) {
    const nlohmann::ordered_json report = {{"shape", shape.text()},
                                           {"kernel", e.kernel},
                                           {"tile", {e.blocking.tile_rows, e.blocking.key_block}},
                                           {"visible", c.visible / c.pairs},
                                           {"computed", c.computed / c.pairs},
                                           {"skipped", share(abi::kHidden)},
                                           {"full", share(abi::kVisible)},
                                           {"mixed", share(abi::kMixed)},
                                           {"missed", c.missed / c.tiles},
                                           {"notes", notes}};
    fmt::print("{}\n", report.dump(2));
    return;
  }
  fmt::print("shape   {}\nkernel  {}\npairs   {:.1f}% visible, {:.1f}% computed\n", shape.text(),
             e.kernel, 100 * c.visible / c.pairs, 100 * c.computed / c.pairs);
  fmt::print("tiles   {:.1f}% skipped, {:.1f}% whole, {:.1f}% mixed, of {} rows by {} keys\n",
             100 * share(abi::kHidden), 100 * share(abi::kVisible), 100 * share(abi::kMixed),
             e.blocking.tile_rows, e.blocking.key_block);
  fmt::print("\nThe first head of the first sequence, with queries down and keys across:\n{}",
             e.small.text());
  for (const std::string& note : notes) fmt::print("\n{}\n", note);
}

}  // namespace

void add_explain(CLI::App& app) {
  const auto a = std::make_shared<ExplainFlags>();
  CLI::App& command =
      *app.add_subcommand("explain", "Show what a spec hides on a shape, and what is skipped");
  add_spec_options(command, a->spec, a->params);
  add_shape_option(command, a->shapes)
      ->required()
      ->allow_extra_args(false)
      ->description("The shape");
  command.add_flag("--json", a->json, "Print one object");
  command.add_option("-o,--output", a->output, "Also draw the mask in this SVG file");
  command.callback([a] { explain(*a); });
}

}  // namespace attnc::tools
