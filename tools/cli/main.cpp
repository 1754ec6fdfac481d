#include "tools/cli/command.h"

int main(int argc, char** argv) {
  using namespace attnc::tools;  // NOLINT(google-build-using-namespace)
  return run_command_line(
      argc, argv, {add_generate, add_tune, add_bench, add_run, add_layer, add_prune, add_info});
}
