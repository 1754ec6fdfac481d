#include <fmt/format.h>

#include <memory>
#include <optional>

#include "tools/cli/command.h"
#include "tools/cli/options.h"
#include "tools/cli/values.h"
#include "tools/formats/npy.h"
#include "tools/measure/loaded_library.h"

namespace attnc::tools {
namespace {

struct RunFlags {
  std::string spec, q, k, v, mask, output, lse;
  std::vector<std::string> params;
  std::vector<int64_t> window;
  std::optional<float> scale;
  std::optional<int64_t> q_offset;
  float softcap = 0, tolerance = 0;
  std::optional<abi::Arithmetic> arithmetic;
  int threads = 0;
  bool causal = false;
};

Array read_tensor(const std::string& path, bool is_mask = false) {
  Array array = read_npy(path, is_mask ? Overflow::saturated : Overflow::refused);
  if (array.dtype == kInt32 || (array.dtype == ATTNC_BOOL && !is_mask)) {
    throw FormatError(
        path, fmt::format("the array has type {}; save it as float32{}",
                          array.dtype == kInt32 ? "int" : "bool", is_mask ? " or bool" : ""));
  }
  if (array.shape.size() > 4 || (array.shape.size() < 2 && !is_mask)) {
    throw FormatError(
        path, fmt::format("the array has shape {}, but it must be [batch, heads, length, dim], "
                          "of which the first two may be left out",
                          array.shape_text()));
  }
  return array;
}

void run(const RunFlags& a) {
  const Array q = read_tensor(a.q);
  const Array k = read_tensor(a.k);
  const Array v = read_tensor(a.v);
  const Array mask = a.mask.empty() ? Array() : read_tensor(a.mask, true);
  std::vector<int64_t> shape = q.shape;
  shape.back() = v.shape.back();
  const Array out = Array::zeros(q.dtype, shape);
  shape.back() = 1;
  Array lse = Array::zeros(ATTNC_F32, shape);

  AttentionArgs args;
  args.q = q.tensor();
  args.k = k.tensor();
  args.v = v.tensor();
  args.out = out.tensor();
  if (!a.lse.empty()) args.lse = lse.tensor();
  if (!a.mask.empty()) args.mask = mask.tensor();
  args.causal = a.causal ? 1 : 0;
  args.has_scale = a.scale ? 1 : 0;
  args.scale = a.scale.value_or(0);
  args.has_q_offset = a.q_offset ? 1 : 0;
  args.q_offset = a.q_offset.value_or(0);
  args.softcap = a.softcap;
  args.tolerance = a.tolerance;
  if (!a.window.empty()) {
    args.has_window = 1;
    args.window_left = a.window[0];
    args.window_right = a.window[1];
  }
  const LoadedLibrary library = LoadedLibrary::open(a.spec);
  const ParamValues params(library.table(), a.params);
  params.block().attach(args);
  const Plan plan(args, library.options(a.threads, a.arithmetic));
  Workspace workspace = plan.workspace();
  plan.run(args, workspace);

  lse.shape.pop_back();
  compiler::Draft output = draft_npy(a.output, out);
  if (!a.lse.empty()) draft_npy(a.lse, lse).commit();
  output.commit();
  fmt::print("wrote {} {} with {}\n", a.output, out.shape_text(), plan.describe());
}

}  // namespace

void add_run(CLI::App& app) {
  const auto a = std::make_shared<RunFlags>();
  CLI::App& command = *app.add_subcommand("run", "Run attention on arrays in .npy files");
  add_spec_options(command, a->spec, a->params);
  command.add_option("--q", a->q, "Queries: [batch, heads, q_length, dim], float32 or float16")
      ->required();
  command.add_option("--k", a->k, "Keys: [batch, kv_heads, kv_length, dim]")->required();
  command.add_option("--v", a->v, "Values: [batch, kv_heads, kv_length, value_dim]")->required();
  command.add_option("-o,--output", a->output, "The .npy file to write")->required();
  command.add_flag("--causal", a->causal, "Hide the keys after each query");
  command.add_option("--scale", a->scale, "By default, 1 / sqrt(dim)");
  command.add_option("--q-offset", a->q_offset,
                     "The first query's position; by default the last ones line up");
  command.add_option("--window", a->window, "LEFT,RIGHT: how far a query sees; -1 for no bound")
      ->delimiter(',')
      ->expected(2);
  command.add_option("--softcap", a->softcap, "Limit the scores to this size with tanh");
  command.add_option("--tolerance", a->tolerance,
                     "The share of each row's weight whose values may go unread");
  command.add_option("--mask", a->mask, "A boolean or additive mask, broadcast as in NumPy");
  command.add_option("--lse", a->lse, "Also write the log-sum-exp to this file");
  for (const char* flag : {"--q", "--k", "--v", "--mask"})
    command.get_option(flag)->check(input_file(flag));
  add_arithmetic_option(command, a->arithmetic);
  add_threads_option(command, a->threads);
  command.callback([a] { run(*a); });
}

}  // namespace attnc::tools
