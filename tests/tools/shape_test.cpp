#include "tools/formats/shape.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace attnc::tools {
namespace {

TEST(Shape, DefaultsAreFilledIn) {
  EXPECT_EQ(parse_shape("h=12,q=1024,d=64").text(), "b=1,h=12,kvh=12,q=1024,k=1024,d=64,dtype=f32");
  EXPECT_EQ(parse_shape(" K = 9, d=8 ,dtype=BF16,causal,\r\n").text(),
            "b=1,h=1,kvh=1,q=9,k=9,d=8,dtype=bf16,causal");
  EXPECT_EQ(parse_shape("q=4,model=768,h=12").dim, 64);
}

TEST(Shape, ItsTextReadsBackTheSame) {
  const std::string text = "b=2,h=8,kvh=2,q=1,k=99,d=64,dv=32,page=16,dtype=f16,cache=i8,causal";
  EXPECT_EQ(parse_shape(text).text(), text);
}

TEST(Shape, ErrorsNameTheCause) {
  const std::map<std::string, std::string> cases = {
      {"q=1", "needs d"},
      {"q=1,d=0", "d is '0'"},
      {"q=1,d=6x", "d is '6x'"},
      {"q=1 2,d=8", "q is '1 2'"},
      {"q=1 d=8", "q is '1 d=8'"},
      {"q=1,d=1,causal=", "causal has no value"},
      {"q=1,d=1,q=2", "q is given twice"},
      {"q=1,d=1,heads=2", "unknown key 'heads'"},
      {"q=1,d=1,dtype=i8", "dtype is 'i8'"},
      {"q=1,d=1,h=3,kvh=2", "multiple of kvh"},
  };
  for (const auto& item : cases) {
    EXPECT_THAT([&] { parse_shape(item.first); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(item.second)));
  }
}

}  // namespace
}  // namespace attnc::tools
