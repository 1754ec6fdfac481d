#include <fmt/core.h>

#include <memory>

#include "tools/cli/command.h"
#include "tools/cli/layer_file.h"
#include "tools/cli/options.h"
#include "tools/cli/values.h"
#include "tools/formats/npy.h"
#include "tools/measure/loaded_library.h"
#include "tools/reference/elements.h"

namespace attnc::tools {
namespace {

struct LayerFlags {
  LayerFile file;
  std::string input, output;
  std::optional<abi::Arithmetic> arithmetic;
  int threads = 0;
  bool bidirectional = false;
};

Array read_input(const std::string& path, int64_t d_model) {
  Array x = read_npy(path);
  if (x.dtype != ATTNC_F32 && x.dtype != ATTNC_F16)
    throw FormatError(path, "the array's type is not a float; save it as float32");
  if (x.shape.size() < 2 || x.shape.size() > 3 || x.shape.back() != d_model) {
    throw FormatError(
        path, fmt::format("the array has shape {}, but the weights need [batch, length, {}]",
                          x.shape_text(), d_model));
  }
  if (x.dtype == ATTNC_F32) return x;
  Array wide = Array::zeros(ATTNC_F32, x.shape);
  for (int64_t i = 0; i < std::ssize(x.bytes) / size_of(x.dtype); ++i) {
    reference::store(wide.bytes.data(), ATTNC_F32, i, reference::load(x.bytes.data(), x.dtype, i));
  }
  return wide;
}

void layer(const LayerFlags& a) {
  require_other_file("--output", a.output, "--weights", a.file.path);
  const LayerWeights weights = a.file.read();
  const LayerConfig config = weights.config();
  const Layer layer(config, LoadedLibrary().options(a.threads, a.arithmetic));

  Array activations = read_input(a.input, config.qkv_weight.columns);
  LayerArgs args;
  args.x = args.y = reinterpret_cast<float*>(activations.bytes.data());
  args.batch = activations.tensor().shape[1];
  args.length = activations.tensor().shape[2];
  args.bidirectional = a.bidirectional ? 1 : 0;
  layer.run(args);
  draft_npy(a.output, activations).commit();
  fmt::print("wrote {} {} with {}\n", a.output, activations.shape_text(), layer.describe());
}

}  // namespace

void add_layer(CLI::App& app) {
  const auto a = std::make_shared<LayerFlags>();
  CLI::App& command =
      *app.add_subcommand("layer", "Run a whole attention layer from a safetensors file");
  command.footer(
      "The weights are qkv.weight and proj.weight as PyTorch stores them, or GPT-2's "
      "c_attn.weight\n"
      "and c_proj.weight. Biases are used if they are there. For example:\n"
      "  attnc layer --weights model.safetensors --prefix h.0.attn --heads 12 --input x.npy -o "
      "y.npy");
  a->file.add_options(command);
  command
      .add_option("--input", a->input, "A .npy file: [batch, length, d_model] or [length, d_model]")
      ->required();
  command.add_option("-o,--output", a->output, "The .npy file to write, in float32")->required();
  command.add_flag("--no-causal", a->bidirectional, "Let every token see every other");
  add_arithmetic_option(command, a->arithmetic);
  add_threads_option(command, a->threads);
  command.callback([a] { layer(*a); });
}

}  // namespace attnc::tools
