// The frequencies of a rotary embedding, after any scaling.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <vector>

namespace attnc::runtime {

class Frequencies {
 public:
  /// Checks the rotary options, for heads of which at most `dim` components may turn.
  Frequencies(const attnc_layer_config& config, int64_t dim);

  /// This is 0 if nothing turns.
  int64_t pairs() const { return std::ssize(usual_); }
  /// Radians for each position, in a sequence that reaches this length.
  const std::vector<double>& at(int64_t length) const {
    return long_.empty() || length <= original_length_ ? usual_ : long_;
  }
  bool depend_on_length() const { return !long_.empty(); }
  /// The longest sequence that takes the usual ones, if they depend on the length.
  int64_t original_length() const { return original_length_; }
  /// Multiplies each cosine and sine.
  double magnitude() const { return magnitude_; }

 private:
  void scale(const attnc_rotary_scaling& s, double base);
  void scale_as_llama3(const attnc_rotary_scaling& s);
  void scale_as_yarn(const attnc_rotary_scaling& s, double base);
  void scale_as_longrope(const attnc_rotary_scaling& s);

  std::vector<double> usual_, long_;
  int64_t original_length_ = 0;
  double magnitude_ = 1;
};

}  // namespace attnc::runtime
