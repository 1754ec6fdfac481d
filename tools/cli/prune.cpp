#include <fmt/format.h>

#include <attnc/attnc.hpp>
#include <memory>

#include "compiler/base/files.h"
#include "tools/cli/command.h"
#include "tools/cli/layer_file.h"

namespace attnc::tools {
namespace {

struct PruneFlags {
  LayerFile file;
  std::vector<int32_t> remove;
  std::string output;
};

void prune(const PruneFlags& a) {
  const Pruned pruned(detail::copy_of(a.file.read()->config), a.remove);
  const LayerConfig config = pruned.config();
  compiler::write_atomically(a.output, {model::pruned_file(config)});
  fmt::print("wrote {} with {} of {} heads\n", a.output, config.kept_count, config.heads);
}

}  // namespace

void add_prune(CLI::App& app) {
  const auto a = std::make_shared<PruneFlags>();
  CLI::App& command = *app.add_subcommand("prune", "Save a layer's weights without some heads");
  command.footer(
      "Example:\n"
      "  attnc prune --weights model.safetensors --prefix h.0.attn --heads 12 --remove 2,7 "
      "-o small.safetensors");
  a->file.add_options(command)->required();
  command.add_option("--remove", a->remove, "Heads, numbered from 0 as before any was pruned")
      ->required()
      ->delimiter(',');
  command.add_option("-o,--output", a->output, "The .safetensors file to write")->required();
  command.callback([a] { prune(*a); });
}

}  // namespace attnc::tools
