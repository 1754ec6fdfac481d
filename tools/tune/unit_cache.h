// Libraries of one spec under many schedules, with each distinct object compiled once.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "compiler/base/process.h"
#include "tools/measure/loaded_library.h"

namespace attnc::tools {

class UnitCache {
 public:
  UnitCache(dsl::Spec spec, abi::Target target) : spec_(std::move(spec)), target_(target) {}

  /// Returns the objects and table that `generate` would make. They live as long as this cache.
  /// Throws std::runtime_error if the compiler fails or misses the deadline.
  LoadedLibrary load(const compiler::Schedules& tuned,
                     std::optional<compiler::Clock::time_point> deadline = std::nullopt);

 private:
  LoadedLibrary load_for_gpu(const compiler::Schedules& tuned,
                             std::optional<compiler::Clock::time_point> deadline);

  dsl::Spec spec_;
  abi::Target target_;
  std::map<std::string, LoadedLibrary> for_gpu_;  // Whole libraries, by their schedules.
  std::map<std::pair<std::string, std::string>, std::shared_ptr<void>>
      loaded_;  // The key is a unit's name and variant.
};

}  // namespace attnc::tools
