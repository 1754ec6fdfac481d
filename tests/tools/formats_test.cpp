// Broken .npy and safetensors files, which must be refused without a large allocation.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <sstream>

#include "runtime/model/files/safetensors.h"
#include "tools/formats/npy.h"

namespace attnc::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::string npy_file(const std::string& header) {
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header;
}

model::Safetensors safetensors_file(const std::string& header, const std::string& data = "") {
  const uint64_t size = header.size();
  const std::string prefix(reinterpret_cast<const char*>(&size), sizeof(size));
  return {std::make_unique<std::istringstream>(prefix + header + data), "w.safetensors"};
}

auto is_refused_for(const char* cause) {
  return ThrowsMessage<tools::FormatError>(HasSubstr(cause));
}

TEST(Formats, BrokenNpyHeaders) {
  const auto read = [](const std::string& order, const std::string& shape) {
    const std::string header =
        "{'descr': '<f4', 'fortran_order': " + order + ", 'shape': (" + shape + ")}";
    return [=] { tools::parse_npy(npy_file(header), "a.npy"); };
  };
  EXPECT_THAT(read("False", "99999999999,"), is_refused_for("truncated"));
  EXPECT_THAT(read("True", "9999999999, 9999999999"), is_refused_for("impossible"));
}

TEST(Formats, BrokenSafetensorsHeaders) {
  EXPECT_THAT([] { safetensors_file("{\"a\":" + std::string(100'000, '[')); },
              is_refused_for("nests"));
  const auto read = [](const std::string& entry, const std::string& data) {
    return [=] { safetensors_file(R"({"a":{)" + entry + "}}", data).read("a"); };
  };
  EXPECT_THAT(read(R"("dtype":"F32","shape":[99999999999],"data_offsets":[0,4])", "1234"),
              is_refused_for("has 4 bytes"));
  EXPECT_THAT(read(R"("dtype":"F64","shape":[1],"data_offsets":[0,8])", "1234567\x7E"),
              is_refused_for("does not fit in f32"));
}

}  // namespace
}  // namespace attnc::test
