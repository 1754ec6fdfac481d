// Turns a graph's masks into attnc's, so that hidden keys are skipped wherever that changes
// nothing.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/bindings/onnxruntime/values/tensor.h"

namespace attnc::ort {

/// A step in making the additive mask, which starts as zeros.
struct Term {
  Tensor values;              ///< They are added, unless there is a fill.
  std::optional<float> fill;  ///< The mask becomes this where `values > 0` equals `where`.
  bool where = false;
};

/// The rows of the sum of some terms of one shape. Any thread may use them.
class TermRows {
 public:
  explicit TermRows(const std::vector<Term>& terms);
  /// `sum` is as wide as a row.
  void load(int64_t row, std::vector<float>& sum, std::vector<float>& scratch) const;

 private:
  const std::vector<Term>& terms_;
  std::vector<Rows> rows_;
};

struct Keys {
  bool empty() const { return begin >= end; }

  int64_t begin, end;
};

/// The keys that each query may see, whatever the mask says.
struct Band {
  /// Hides nothing, and puts each sequence's first query at `offset`.
  Band(int64_t batch, int64_t keys, int64_t offset);

  /// The keys that all the queries from `first` to `last` see.
  Keys seen_by(int64_t sequence, int64_t first, int64_t last) const;

  int64_t left = -1, right = -1;  ///< These are attnc's window.
  std::vector<int32_t> offsets, lengths;
  /// Later keys are not hidden, but have a mask of the lowest float, as in Microsoft's operators.
  bool future_is_finite = false;
};

/// Exporters mask with the lowest float, or with -10,000. Such a key has a weight of exactly 0 if
/// its row has another that is far enough above it, and only then may it be hidden.
class Masking {
 public:
  /// The terms have the scores' shape. `bound` gives a limit on the magnitude of the scores, and is
  /// called only if the mask is too mild to decide without one.
  Masking(std::vector<Term> terms, Band band, const Shape& scores,
          const std::function<float()>& bound);

  /// It is narrowed to the keys that matter.
  const Band& band() const { return band_; }
  /// Whether the narrowed band says all that the mask does.
  bool band_suffices() const { return band_suffices_; }
  /// If the mask only hides keys at both ends of each sequence, this has the first that is kept in
  /// each. Otherwise it is empty.
  std::vector<int32_t> starts() const;
  /// It has rank 4, and is right with the given band or the narrowed one. There must be a term.
  Tensor mask() const;

 private:
  /// No model's scores come near this.
  static constexpr float kBeyondAnyScore = 1e30f;

  struct Row {
    Keys kept;     // from the first key that matters to the last
    float top;     // the mask's highest value among the keys that are surely seen
    bool is_zero;  // at all the kept keys
    bool is_mild;  // A bound on the scores might hide more.
  };

  void merge_repeats();
  void scan();
  Row scan_row(int64_t row, const std::vector<float>& mask) const;
  float floor_under(float top) const;
  void make_future_a_term();
  void narrow();
  bool is_described(int64_t row) const;
  int64_t sequence_of(int64_t row) const { return row / (distinct_[1] * distinct_[2]); }

  std::vector<Term> terms_;
  Band band_;
  Shape scores_, distinct_;      // The second has an extent of 1 wherever the mask repeats.
  float gap_ = kBeyondAnyScore;  // A key this far under its row's top has no weight.
  std::vector<Row> rows_;
  bool band_suffices_ = true;
};

}  // namespace attnc::ort
