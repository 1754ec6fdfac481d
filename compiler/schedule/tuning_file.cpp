#include "compiler/schedule/tuning_file.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "compiler/base/files.h"
#include "dsl/language/identifier.h"

namespace attnc::compiler {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxNesting = 8;

template <class... Arguments>
void expect(bool holds, fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  if (!holds)
    throw std::invalid_argument(fmt::format(message, std::forward<Arguments>(arguments)...));
}

Json parse_object(std::string_view line) {
  std::vector<std::set<std::string>> keys(kMaxNesting + 1);
  const auto check = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    expect(depth < kMaxNesting, "nesting is deeper than the limit of {}", kMaxNesting);
    if (event == Json::parse_event_t::object_start) keys[depth + 1].clear();
    expect(event != Json::parse_event_t::key || keys[depth].insert(parsed).second,
           "{} is given twice", event == Json::parse_event_t::key ? parsed.dump() : "");
    return true;
  };
  Json object = Json::parse(line, check);
  expect(object.is_object(), "each line must be one JSON object");
  return object;
}

/// Removes each field as it is read, so that what is left is unknown.
class EntryReader {
 public:
  explicit EntryReader(Json object) : rest_(std::move(object)) {}

  TuningEntry read() {
    const int64_t format = integer("format", take("format"));
    expect(format == kTuningFormat, "format {} is not known to this attnc, which reads format {}",
           format, kTuningFormat);
    TuningEntry entry = {text("machine"), text("spec"), text("spec_hash"), kernel()};
    entry.schedule = default_schedule(entry.kernel);
    const Json knobs = object("schedule");
    for (const auto& [name, value] : knobs.items())
      set_knob(entry.schedule, name, integer(name, value));
    if (const auto fault = fault_of(entry.kernel, entry.schedule))
      throw std::invalid_argument(*fault);
    if (rest_.contains("measured")) entry.measurement = object("measured").dump();
    expect(rest_.empty(), "unexpected key '{}'", rest_.empty() ? "" : rest_.begin().key());
    return entry;
  }

 private:
  Json take(const std::string& key) {
    expect(rest_.contains(key), "'{}' is missing", key);
    Json value = std::move(rest_[key]);
    rest_.erase(key);
    return value;
  }

  static int64_t integer(const std::string& key, const Json& value) {
    const double number = value.is_number() ? value.get<double>() : 0.5;
    expect(std::abs(number) < 1e15 && std::floor(number) == number,
           "{} is {}; it must be an integer", key, value.dump());
    return static_cast<int64_t>(number);
  }

  std::string text(const std::string& key) {
    const Json value = take(key);
    expect(value.is_string(), "{} is {}; it must be a string", key, value.dump());
    return value;
  }

  Json object(const std::string& key) {
    Json value = take(key);
    expect(value.is_object(), "{} is {}; it must be an object", key, value.dump());
    return value;
  }

  template <class Names>
  size_t one_of(const std::string& key, const Names& names) {
    const std::string value = text(key);
    const auto found = std::ranges::find(names, dsl::lower_case(value));
    expect(found != names.end(), "{} is '{}'; it must be one of {}", key, value,
           fmt::join(names, ", "));
    return found - names.begin();
  }

  int dimension(const std::string& key) {
    const Json value = take(key);
    if (value.is_string() && dsl::lower_case(value.get<std::string>()) == "any")
      return dsl::HeadShape::kAny;
    const int64_t dim = integer(key, value);
    expect(dim >= 1 && dim <= dsl::kMaxHeadDim, "{} is {}; it must be from 1 to {}", key, dim,
           dsl::kMaxHeadDim);
    return static_cast<int>(dim);
  }

  KernelId kernel() {
    KernelId id = {static_cast<abi::Target>(one_of("target", abi::kTargetNames)),
                   static_cast<Stage>(one_of("kernel", kStageNames))};
    expect(!is_cuda(id.target) || id.stage <= Stage::decode,
           "only prefill and decode have schedules on CUDA");
    expect(id.target != abi::Target::sm_90a || id.stage == Stage::prefill,
           "only prefill has a schedule on sm_90a, which decodes as sm_90 does");
    if (id.has_head()) {
      id.head.dim = dimension("head_dim");
      id.head.value_dim = rest_.contains("value_dim") ? dimension("value_dim") : id.head.dim;
      expect((id.head.dim == 0) == (id.head.value_dim == 0),
             "both dimensions must be \"any\", or neither");
    }
    if (rest_.contains("arithmetic"))
      id.arithmetic = abi::kArithmetics.at(one_of("arithmetic", abi::kArithmeticNames));
    if (id.has_type()) {
      const std::string name = text("dtype");
      id.type = dsl::parse_dtype(name).value_or(dsl::DType::boolean);
      expect(id.type != dsl::DType::boolean,
             "dtype is '{}'; it must be f32, f16, bf16, i8, q8_0 or q4_0", name);
    }
    const std::optional<KernelId> provided = kernel_on(id.target, id);
    expect(provided.has_value(), "there is no such kernel as {}", id.text());
    return provided.value_or(id);
  }

  Json rest_;
};

Json to_json(TuningEntry entry) {
  const KernelId& id = entry.kernel;
  Json line = {{"format", kTuningFormat},
               {"machine", entry.machine},
               {"spec", entry.spec},
               {"target", abi::name_of(id.target)},
               {"kernel", kStageNames.at(static_cast<size_t>(id.stage))}};
  if (id.has_head()) {
    line["head_dim"] = id.head.dim == dsl::HeadShape::kAny ? Json("any") : Json(id.head.dim);
    if (id.head.value_dim != id.head.dim) line["value_dim"] = id.head.value_dim;
  }
  if (id.has_type()) line["dtype"] = name_of(id.type);
  if (id.arithmetic != abi::Arithmetic::f32) line["arithmetic"] = name_of(id.arithmetic);
  for (const Knob& knob : knobs_of(entry.schedule))
    line["schedule"][std::string(knob.name)] = *knob.value;
  line["measured"] = Json::parse(entry.measurement);
  line["spec_hash"] = entry.spec_hash;
  return line;
}

}  // namespace

std::vector<TuningEntry> parse_tuning(const dsl::Source& source) {
  std::vector<TuningEntry> entries;
  const std::string_view text = source.text();
  for (size_t start = 0, number = 1; start < text.size(); ++number) {
    const std::string_view line = text.substr(start, text.find('\n', start) - start);
    try {
      if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
        entries.push_back(EntryReader(parse_object(line)).read());
        entries.back().origin = fmt::format("{}:{}", source.name(), number);
      }
    } catch (const Json::parse_error& error) {
      source.fail(start + std::min(error.byte - 1, line.size()),
                  "this is not valid JSON; each line must hold one object");
    } catch (const std::exception& error) {
      source.fail(start, error.what());
    }
    start += line.size() + 1;
  }
  return entries;
}

std::vector<TuningEntry> read_tuning(const std::filesystem::path& path) {
  return parse_tuning(dsl::Source::read(path));
}

std::string format_tuning(const std::vector<TuningEntry>& entries) {
  std::map<std::tuple<std::string, std::string, KernelId>, std::string> lines;
  for (const TuningEntry& e : entries) lines[{e.machine, e.spec, e.kernel}] = to_json(e).dump();
  std::string text;
  for (const auto& [key, line] : lines) text += line + "\n";
  return text;
}

void merge_into(const std::filesystem::path& path, const TuningEntry& entry) {
  const DirectoryLock lock(std::filesystem::absolute(path).parent_path());
  std::vector<TuningEntry> entries;
  if (std::filesystem::is_regular_file(path)) entries = read_tuning(path);
  entries.push_back(entry);
  const std::string text = format_tuning(entries);
  expect(text.size() <= dsl::Source::kMaxBytes,
         "{} would pass the limit of {} bytes; tune into another file", path.string(),
         dsl::Source::kMaxBytes);
  write_atomically(path, {text});
}

}  // namespace attnc::compiler
