#include "tools/cli/command.h"

int main(int argc, char** argv) {
  using namespace attnc::tools;  // NOLINT(google-build-using-namespace)
  const auto generate = [](CLI::App& app) { add_generate(app, needs_of_model); };
  return run_command_line(
      argc, argv,
      {generate, add_tune, add_bench, add_explain, add_run, add_layer, add_prune, add_info});
}
