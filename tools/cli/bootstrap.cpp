// The generator alone. It builds the stock library, which the whole command links.
#include "tools/cli/command.h"

int main(int argc, char** argv) {
  const auto add = [](CLI::App& app) { attnc::tools::add_generate(app, nullptr); };
  return attnc::tools::run_command_line(argc, argv, {add});
}
