// Tuning files, and which of their entries a spec takes.
#include "compiler/schedule/tuning.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace attnc::compiler {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

const char* const kLine =
    R"({"format":1,"machine":"M","spec":"s","target":"avx2","kernel":"decode","head_dim":64,"dtype":"f32",)"
    R"("schedule":{"score_rows":2,"weigh_rows":4,"weigh_vectors":2,"key_block":32,"streams":4,"prefetch":0},)"
    R"("measured":{"gain":1.5,"note":"é"},"spec_hash":"plain"})"
    "\n";

std::string line_with(const std::string& from, const std::string& to, std::string line = kLine) {
  return line.replace(line.find(from), from.size(), to);
}

std::vector<TuningEntry> parse(const std::string& text) { return parse_tuning({"t.jsonl", text}); }

std::string error_of(const std::string& text) {
  try {
    parse(text);
  } catch (const dsl::SourceError& error) {
    return error.what();
  }
  return "no error";
}

/// Each line leaves every knob to its default.
std::vector<std::string> lines_of_every_kernel() {
  std::vector<std::string> lines = {
      R"({"format":1,"machine":"M","spec":"s","spec_hash":"plain","schedule":{}})"};
  const auto with_each = [&](std::string_view key, const std::vector<std::string>& values) {
    for (size_t n = 0, count = lines.size(); n < count; ++n) {
      for (const std::string& value : values)
        lines.push_back(fmt::format(R"({{"{}":{},{})", key, value, lines[n].substr(1)));
    }
  };
  const auto quoted = [](const auto& names) {
    std::vector<std::string> values(names.size());
    std::ranges::transform(names, values.begin(),
                           [](auto name) { return fmt::format(R"("{}")", name); });
    return values;
  };
  with_each("target", quoted(abi::kTargetNames));
  with_each("kernel", quoted(kStageNames));
  with_each("arithmetic", quoted(abi::kArithmeticNames));
  with_each("dtype", quoted(std::array{"f32", "bf16", "i8", "q8_0", "q4_0"}));
  with_each("head_dim", {"1", "8", "64", "80", "576", R"("any")"});
  return lines;
}

ChosenTuning choose(const std::string& text,
                    const std::string& spec = "name = 's'\nhead_dim = 64") {
  return choose_tuning(parse(text), dsl::parse_spec({"s.toml", spec}), {abi::Target::avx2}, "M");
}

TEST(TuningFile, IsWrittenBackWhole) { EXPECT_EQ(format_tuning(parse(kLine)), kLine); }

TEST(TuningFile, ReadsTheSameHoweverItWasSaved) {
  for (const std::string& text :
       {"\xEF\xBB\xBF" + line_with("\n", "\r\n"), " \n\n  " + line_with("\n", ""),
        line_with("f32", "Float32"), line_with("avx2", "AVX2"), line_with(":32", ": 32.0")}) {
    EXPECT_EQ(format_tuning(parse(text)), kLine);
  }
}

TEST(TuningFile, AKnobThatIsLeftOutTakesItsDefault) {
  const TuningEntry entry = parse(line_with(R"(,"prefetch":0)", "")).at(0);
  EXPECT_EQ(text_of(entry.schedule, compiler::default_schedule(entry.kernel)),
            "score_rows=2,key_block=32");
}

TEST(TuningFile, MergesInOrderAndTheLaterEntryWins) {
  const std::string smaller = line_with(":64", ":8");
  const std::string elsewhere = line_with(R"("M")", R"("A")");
  EXPECT_EQ(format_tuning(parse(line_with(":32", ":16") + smaller + kLine + elsewhere)),
            elsewhere + smaller + kLine);
}

TEST(TuningFile, AMalformedLineIsALocatedError) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {std::string(kLine).substr(0, 40), "2:41: error: this is not valid JSON"},
      {"[1]", "must be one JSON object"},
      {std::string(100000, '['), "deeper than the limit of 8"},
      {line_with(":1,", ":2,"), "format 2 is not known"},
      {line_with(R"("machine":"M",)", ""), "'machine' is missing"},
      {line_with(R"("M")", "7"), "machine is 7; it must be a string"},
      {line_with("measured", "measurd"), "unexpected key 'measurd'"},
      {line_with("avx2", "mips"), "target is 'mips'; it must be one of x86-64, avx2, avx512"},
      {line_with(":64", ":577"), "head_dim is 577"},
      {line_with(":64", R"(:64,"arithmetic":"i16")"),
       "there is no such kernel as avx2 decode d=64 f32 arithmetic=i16"},
      {line_with(":64", ":8", line_with("f32", "q8_0")), "no such kernel as avx2 decode d=8 q8_0"},
      {line_with("f32", "f8"), "dtype is 'f8'"},
      {line_with("prefetch", "prefech"), "has no 'prefech'; it has score_rows"},
      {line_with("prefetch", "key_block"), "\"key_block\" is given twice"},
      {line_with(":32", ":0"), "key_block is 0; it must be from 4 to 256"},
      {line_with(":32", ":1e99"), "must be an integer"},
      {line_with(":32", ":36"), "key_block must be a multiple of the vector's lanes (8)"},
      {line_with(":2,", ":3,"), "score_rows must be a power of two"},
  };
  for (const auto& [line, message] : cases) {
    EXPECT_THAT(error_of(kLine + line),
                testing::AllOf(StartsWith("t.jsonl:2:"), HasSubstr(message)));
  }
}

TEST(TuningFile, EveryKernelThatALineCanNameIsRefusedOrWrittenBack) {
  int accepted = 0;
  for (const std::string& line : lines_of_every_kernel()) {
    if (error_of(line) != "no error") continue;
    const std::string text = format_tuning(parse(line));
    EXPECT_EQ(format_tuning(parse(text)), text);
    ++accepted;
  }
  EXPECT_GT(accepted, 0);
}

TEST(Tuning, ThisMachinesEntryWinsWithoutAWarning) {
  const ChosenTuning chosen =
      choose(kLine + line_with(":32", ":16", line_with(R"("M")", R"("Z")")));
  ASSERT_EQ(chosen.schedules.size(), 1);
  EXPECT_THAT(text_of(chosen.schedules.begin()->second), HasSubstr("key_block=32"));
  EXPECT_THAT(chosen.warnings, IsEmpty());
  EXPECT_THAT(choose(kLine, "name = 'renamed'\nhead_dim = [64, 80]").warnings, IsEmpty());
}

TEST(Tuning, APoorerMatchIsUsedWithAWarning) {
  const ChosenTuning foreign = choose(line_with(R"("M")", R"("Z")"));
  EXPECT_EQ(foreign.schedules.size(), 1);
  EXPECT_THAT(foreign.warnings,
              ElementsAre(StartsWith(
                  "t.jsonl:1:1: warning: avx2 decode d=64 f32 was tuned on another machine, Z")));
  const ChosenTuning stale = choose(kLine, "name = 's'\nhead_dim = 64\nmask = 'k < q'");
  EXPECT_EQ(stale.schedules.size(), 1);
  EXPECT_THAT(stale.warnings, ElementsAre(HasSubstr("an older version of this spec")));
  EXPECT_THAT(choose(kLine, "name = 's'\nhead_dim = 32").warnings,
              ElementsAre(HasSubstr("every schedule is the default")));
}

TEST(Tuning, TheHashFollowsMeaningAndNotSpelling) {
  const auto hash = [](const std::string& mask, const std::string& span) {
    return spec_hash(dsl::parse_spec(
        {"s", "name = 's'\nhead_dim = 8\nmask = '" + mask + "'\nparams.span = " + span}));
  };
  EXPECT_EQ(hash("q - k < span", "9"), hash("(q-k)<span", "9"));
  EXPECT_NE(hash("q - k < span", "9"), hash("k - q < span", "9"));
  EXPECT_NE(hash("q - k < span", "9"), hash("q - k < span", "10"));
}

TEST(Tuning, EveryDefaultIsSoundAndPromising) {
  const dsl::Spec spec =
      dsl::parse_spec({"s", "name = 's'\nhead_dim = [32, 64, 72, 80, 96, 128, 256, 'any']"});
  for (const CpuTarget& target : parse_targets({})) {
    for (const compiler::KernelId& kernel : compiler::kernels_of(spec, target.id)) {
      EXPECT_TRUE(compiler::is_promising(kernel, compiler::default_schedule(kernel),
                                         {"", 32 << 10, 512 << 10}))
          << kernel.text();
    }
  }
}

}  // namespace
}  // namespace attnc::compiler
