#include <HalideBuffer.h>

#include <array>
#include <attnc/attnc.hpp>
#include <iostream>

#include "doubled.h"
#include "keys_after.h"
#include "keys_before.h"

int main() {
  const std::array<float, 3> zeros = {};
  const std::array<float, 3> values = {1, 2, 4};
  for (const attnc_library* library : {&keys_before_library, &keys_after_library}) {
    Halide::Runtime::Buffer<float> out(3);
    attnc::AttentionArgs args;
    args.q = args.k = attnc_bhsd(zeros.data(), ATTNC_F32, 1, 1, 3, 1);
    args.v = attnc_bhsd(values.data(), ATTNC_F32, 1, 1, 3, 1);
    args.out = attnc_bhsd(out.data(), ATTNC_F32, 1, 1, 3, 1);
    attnc::Options options;
    options.library = library;
    attnc::attention(args, options);
    doubled(out, out);
    std::cout << out(0) << ' ' << out(1) << ' ' << out(2) << '\n';
  }
}
