#include "tools/cli/command.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <exception>
#include <new>
#include <system_error>

#include "compiler/base/files.h"
#include "dsl/language/source.h"
#include "tools/cli/values.h"

namespace attnc::tools {

std::vector<compiler::TuningEntry> read_tunings(const std::vector<std::string>& paths) {
  std::vector<compiler::TuningEntry> all;
  for (const std::string& path : paths) {
    compiler::protect(path, "--tuning");
    const std::vector<compiler::TuningEntry> entries = compiler::read_tuning(path);
    if (entries.empty()) fmt::print(stderr, "{}:1:1: warning: the file has no entries\n", path);
    all.insert(all.end(), entries.begin(), entries.end());
  }
  return all;
}

compiler::Schedules choose_schedules(const std::vector<compiler::TuningEntry>& entries,
                                     const dsl::Spec& spec,
                                     const std::vector<abi::Target>& targets) {
  const auto [schedules, warnings] =
      choose_tuning(entries, spec, targets, compiler::this_machine().name);
  for (const std::string& warning : warnings) fmt::print(stderr, "{}\n", warning);
  return schedules;
}

int run_command_line(int argc, char** argv, std::initializer_list<AddCommand> commands) {
  CLI::App app("attnc compiles multi-head attention ahead of time.", "attnc");
  app.require_subcommand(1);
  app.set_version_flag("--version", "attnc " ATTNC_VERSION_TEXT);
  for (const AddCommand add : commands) add(app);
  check_values_strictly(app);
  try {
    app.parse(argc, argv);
    if (std::fflush(stdout) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot write the standard output");
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const compiler::Clash& error) {
    fmt::print(stderr, "attnc: error: {}\n", error.what());
    return 2;
  } catch (const dsl::SourceError& error) {
    fmt::print(stderr, "{}\n", error.what());
  } catch (const std::bad_alloc&) {
    fmt::print(stderr, "attnc: error: out of memory\n");
  } catch (const std::exception& error) {
    fmt::print(stderr, "attnc: error: {}\n", error.what());
  }
  return 1;
}

}  // namespace attnc::tools
