#include <fmt/format.h>
#include <fmt/ranges.h>

#include <memory>

#include "tools/cli/command.h"
#include "tools/cli/layer_file.h"
#include "tools/cli/model.h"
#include "tools/cli/options.h"
#include "tools/cli/values.h"
#include "tools/formats/npy.h"
#include "tools/measure/loaded_library.h"
#include "tools/reference/elements.h"

namespace attnc::tools {
namespace {

struct LayerFlags {
  LayerFile file;
  std::string model, part, input, context, positions, output;
  int64_t layer = 0;
  std::optional<float> scale;
  std::string rotary;
  float rotary_base = 0;
  int64_t rotary_dim = 0;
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

Array read_positions(const std::string& path, const Array& x) {
  Array positions = read_npy(path);
  const std::vector wanted(x.shape.begin(), x.shape.end() - 1);
  if (positions.dtype == kInt32 && positions.shape == wanted) return positions;
  throw FormatError(path, fmt::format("the array must hold integers, and have shape [{}]",
                                      fmt::join(wanted, ", ")));
}

void run_layer(const LayerFlags& a, const LayerConfig& config) {
  const Layer layer(config, LoadedLibrary().options(a.threads, a.arithmetic));
  Array activations = read_input(a.input, config.proj_weight.rows);
  LayerArgs args;
  args.x = args.y = reinterpret_cast<float*>(activations.bytes.data());
  args.batch = activations.tensor().shape[1];
  args.length = activations.tensor().shape[2];
  args.bidirectional = a.bidirectional ? 1 : 0;

  Array context;
  if (!a.context.empty()) {
    context =
        read_input(a.context, config.cross ? config.k_weight.columns : config.proj_weight.rows);
    if (context.tensor().shape[1] != args.batch) {
      throw FormatError(a.context, fmt::format("the array has a batch of {}, but the input has {}",
                                               context.tensor().shape[1], args.batch));
    }
    args.context = context.bytes.data();
    args.context_length = context.tensor().shape[2];
  }
  const Array positions = a.positions.empty() ? Array() : read_positions(a.positions, activations);
  if (!a.positions.empty())
    args.positions = reinterpret_cast<const int32_t*>(positions.bytes.data());

  layer.run(args);
  draft_npy(a.output, activations).commit();
  fmt::print("wrote {} {} with {}\n", a.output, activations.shape_text(), layer.describe());
}

void layer_of_model(const LayerFlags& a) {
  const auto loaded = open_model(a.model)->read(a.part, a.layer);
  const LayerConfig config = detail::copy_of(loaded->config);
  if (config.cross && a.context.empty()) throw CLI::RequiresError("--part cross", "--context");
  run_layer(a, config);
}

void layer_of_file(const LayerFlags& a) {
  if (a.file.path.empty()) throw CLI::RequiredError("--weights, or --model,");
  const auto loaded = a.file.read();
  LayerConfig config = detail::copy_of(loaded->config);
  config.has_scale = a.scale ? 1 : 0;
  config.scale = a.scale.value_or(0);
  if (!a.rotary.empty())
    config.rotary = a.rotary == "halves" ? ATTNC_ROTARY_HALVES : ATTNC_ROTARY_INTERLEAVED;
  config.rotary_base = a.rotary_base;
  config.rotary_dim = a.rotary_dim;
  run_layer(a, config);
}

}  // namespace

void add_layer(CLI::App& app) {
  const auto a = std::make_shared<LayerFlags>();
  CLI::App& command = *app.add_subcommand(
      "layer", "Run a whole attention layer of a model, or of a safetensors file");
  command.footer(
      "In a file, the weights are qkv.weight and proj.weight as PyTorch stores them, or GPT-2's\n"
      "c_attn.weight and c_proj.weight. Biases are used if they are there. For example:\n"
      "  attnc layer --model SmolLM2-135M --layer 3 --input x.npy -o y.npy\n"
      "  attnc layer --weights model.safetensors --prefix h.0.attn --heads 12 --input x.npy -o "
      "y.npy");
  auto* model =
      command.add_option("--model", a->model, "A folder with config.json and safetensors");
  model->needs(
      command.add_option("--layer", a->layer, "Which of its layers, from 0")->needs(model));
  command.add_option("--part", a->part, "Which kind of attention, if it has several")
      ->check(CLI::IsMember({"encoder", "decoder", "cross", "text", "vision"}))
      ->needs(model);
  command
      .add_option("--context", a->context, "What a cross layer attends to, shaped as the input is")
      ->needs(model);

  auto* weights = a->file.add_options(command)->excludes(model);
  command.add_option("--scale", a->scale, "By default, 1 / sqrt(head dimension)")->needs(weights);
  auto* rotary =
      command.add_option("--rotary", a->rotary, "How a rotary embedding pairs components")
          ->check(CLI::IsMember({"halves", "interleaved"}))
          ->needs(weights);
  command.add_option("--rotary-base", a->rotary_base, "By default, 10000")
      ->check(CLI::PositiveNumber)
      ->needs(rotary);
  command.add_option("--rotary-dim", a->rotary_dim, "How many components turn; by default, all")
      ->check(CLI::PositiveNumber)
      ->needs(rotary);
  command.add_option("--positions", a->positions,
                     "A .npy file of each token's position, for rotation");
  command
      .add_option("--input", a->input, "A .npy file: [batch, length, d_model] or [length, d_model]")
      ->required();
  command.add_option("-o,--output", a->output, "The .npy file to write, in float32")->required();
  command.add_flag("--no-causal", a->bidirectional, "Let every token see every other");
  for (const char* flag : {"--input", "--context", "--positions"})
    command.get_option(flag)->check(input_file(flag));
  add_arithmetic_option(command, a->arithmetic);
  add_threads_option(command, a->threads);
  command.callback([a] { a->model.empty() ? layer_of_file(*a) : layer_of_model(*a); });
}

}  // namespace attnc::tools
