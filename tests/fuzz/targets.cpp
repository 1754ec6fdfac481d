// The libFuzzer targets, which tools/fuzz runs. A parser may only succeed or throw its own error.
#include <cstdlib>
#include <iostream>
#include <map>
#include <sstream>

#include "compiler/schedule/tuning_file.h"
#include "dsl/language/derivative.h"
#include "dsl/language/parser.h"
#include "dsl/language/spec.h"
#include "runtime/model/layer_file.h"
#include "runtime/model/model.h"
#include "tests/fuzz/random_call.h"
#include "tools/formats/npy.h"
#include "tools/formats/shape.h"

namespace attnc::test {
namespace {

void expect_invariant(bool holds) {
  if (!holds) std::abort();
}

void fuzz_api(const std::string& bytes) {
  random_call({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()});
}

/// The lines are config.json, the index if there is one, and the header of every safetensors file.
/// That header's last number is the size of the data.
model::Folder folder_of(const std::string& bytes) {
  std::istringstream lines(bytes);
  std::string config;
  std::string index;
  std::string header;
  for (std::string* line : {&config, &index, &header}) std::getline(lines, *line);
  const uint64_t length = header.size();
  const uint64_t size = std::strtoull(header.c_str() + (header.rfind(',') + 1), nullptr, 10);
  const std::string tensors = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) +
                              header + std::string(size % 4096, '<');
  return {"fuzz", [=](const std::string& name) -> std::unique_ptr<std::istream> {
            if (name == "config.json") return std::make_unique<std::istringstream>(config);
            if (name == (index.empty() ? "model.safetensors" : "shard"))
              return std::make_unique<std::istringstream>(tensors);
            if (!name.ends_with(".index.json")) return nullptr;
            return std::make_unique<std::istringstream>(index);
          }};
}

void fuzz_model(const std::string& bytes) try {
  model::Model model(folder_of(bytes));
  for (const std::string_view part : model.parts()) {
    attnc_layer* layer = nullptr;
    expect_invariant(attnc_layer_create(&model.read(part, 0)->config, nullptr, &layer) <=
                     ATTNC_UNSUPPORTED);
    attnc_layer_destroy(layer);
  }
} catch (const model::FormatError&) {  // NOLINT(bugprone-empty-catch)
}

void fuzz_npy(const std::string& bytes) try {
  const tools::Array array = tools::parse_npy(bytes, "fuzz");
  expect_invariant(tools::byte_count(array.shape, tools::size_of(array.dtype)) ==
                   std::ssize(array.bytes));
} catch (const tools::FormatError&) {  // NOLINT(bugprone-empty-catch)
}

void fuzz_safetensors(const std::string& bytes) try {
  model::Safetensors file(std::make_unique<std::istringstream>(bytes), "fuzz");
  const model::LayerChoice choice = {.heads = file.metadata().empty() ? 2 : 0};
  const auto loaded = model::read_layer_file(std::move(file), choice);
  attnc_layer* layer = nullptr;
  expect_invariant(attnc_layer_create(&loaded->config, nullptr, &layer) <= ATTNC_UNSUPPORTED);
  attnc_layer_destroy(layer);
} catch (const tools::FormatError&) {  // NOLINT(bugprone-empty-catch)
}

void fuzz_shape(const std::string& bytes) {
  std::string text;
  try {
    text = tools::parse_shape(bytes).text();
  } catch (const std::invalid_argument&) {
    return;
  }
  expect_invariant(tools::parse_shape(text).text() == text);
}

/// As a whole spec, and each of its quoted parts as an expression.
void fuzz_spec(const std::string& bytes) {
  try {
    dsl::parse_spec({"fuzz", bytes});
  } catch (const dsl::SourceError&) {  // NOLINT(bugprone-empty-catch)
  }
  const std::vector<dsl::Param> params = {{"cap"},
                                          {"span", dsl::Kind::integer},
                                          {"doc", dsl::Kind::integer, 1},
                                          {"bias", dsl::Kind::real, 2}};
  std::istringstream pieces(bytes);
  for (std::string text; std::getline(pieces, text, '"');) {
    for (const dsl::Kind kind : {dsl::Kind::real, dsl::Kind::boolean}) {
      try {
        const dsl::Expression tree = dsl::parse_expression(text, params, kind);
        expect_invariant(tree.back().kind == kind &&
                         dsl::differentiate(tree).back().kind == dsl::Kind::real);
      } catch (const dsl::ExpressionError& error) {
        expect_invariant(error.offset() <= text.size());
      }
    }
  }
}

void fuzz_tuning(const std::string& bytes) {
  std::string text;
  try {
    text = compiler::format_tuning(compiler::parse_tuning({"fuzz", bytes}));
  } catch (const dsl::SourceError&) {
    return;
  }
  expect_invariant(compiler::format_tuning(compiler::parse_tuning({"again", text})) == text);
}

void (*chosen_target)(const std::string&) = nullptr;

}  // namespace
}  // namespace attnc::test

// libFuzzer ignores a flag with two dashes.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  using namespace attnc::test;  // NOLINT(google-build-using-namespace)
  const std::map<std::string, void (*)(const std::string&)> targets = {
      {"--target=api", fuzz_api},      {"--target=model", fuzz_model},
      {"--target=npy", fuzz_npy},      {"--target=safetensors", fuzz_safetensors},
      {"--target=shape", fuzz_shape},  {"--target=spec", fuzz_spec},
      {"--target=tuning", fuzz_tuning}};
  if (*argc < 2 || !targets.contains((*argv)[1])) {
    std::cerr << "The first argument must be --target=NAME; see tools/fuzz.\n";
    std::_Exit(2);
  }
  chosen_target = targets.at((*argv)[1]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attnc::test::chosen_target({reinterpret_cast<const char*>(data), size});
  return 0;
}
