// A spec's own mask, with its params set at run time.
#include <attnc/attnc.hpp>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "sliding_window.h"

int main() try {
  constexpr int64_t kLength = 1000;
  constexpr int64_t kDim = 64;

  // With equal scores, each output is the mean position of the keys that its query sees.
  const std::vector<float> zeros(kLength * kDim);
  std::vector<float> positions;
  for (int64_t j = 0; j < kLength; ++j)
    positions.insert(positions.end(), kDim, static_cast<float>(j));
  std::vector<float> out(kLength * kDim);

  sliding_window_params params = sliding_window_default_params();
  params.span = 101;
  params.keep = 0;

  attnc::AttentionArgs args;
  args.q = args.k = attnc_bhsd(zeros.data(), ATTNC_F32, 1, 1, kLength, kDim);
  args.v = attnc_bhsd(positions.data(), ATTNC_F32, 1, 1, kLength, kDim);
  args.out = attnc_bhsd(out.data(), ATTNC_F32, 1, 1, kLength, kDim);
  ATTNC_SET_PARAMS(&args, &params);
  attnc::Options options;
  options.library = &sliding_window_library;
  attnc::attention(args, options);

  std::cout << "query 999 sees keys 899 to 999, whose mean is " << out.back() << '\n';
  return std::abs(out.back() - 949) < 0.01 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
