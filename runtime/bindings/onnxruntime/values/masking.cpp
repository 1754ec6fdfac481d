#include "runtime/bindings/onnxruntime/values/masking.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <utility>

namespace attnc::ort {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
/// Under this much less than 0, exp gives 0 in f32.
constexpr float kUnderflow = 110;
/// A mask that is milder than this is a bias, and is not worth a bound on the scores.
constexpr float kWorthABound = 5000;
/// A mask with more elements is not copied only to skip more of its tiles.
constexpr int64_t kLargestCopy = 1 << 23;

bool are_equal(const std::vector<int32_t>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
}

/// Transformers writes a mask of padded keys out in full, with the same row for every query.
bool has_equal_rows(const Tensor& mask) {
  const Rows rows(mask);
  if (!rows.are_dense()) return false;
  const int64_t queries = mask.extent(2);
  const int64_t bytes = rows.width() * bytes_in(mask.type);
  std::atomic<bool> equal = true;
  in_parallel(rows.count(), rows.width(), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end && equal; ++r) {
      if (r % queries > 0 && std::memcmp(rows[r], rows[r - 1], bytes) != 0) equal = false;
    }
  });
  return equal;
}

Tensor without_repeats(Tensor mask) {
  for (const int64_t axis : {0, 1, 2}) {
    if (mask.layout.repeats(axis)) mask = mask.sliced(axis, 0, 1);
  }
  return mask;
}

bool is_attncs_own(const Term& term) {
  if (!term.fill) return is_real(term.values.type) && term.values.factor == 1;
  return term.values.type == kBool && *term.fill == kHidden && !term.where;
}

}  // namespace

TermRows::TermRows(const std::vector<Term>& terms) : terms_(terms) {
  for (const Term& term : terms) rows_.emplace_back(term.values);
}

void TermRows::load(int64_t row, std::vector<float>& sum, std::vector<float>& scratch) const {
  const bool starts_the_sum = !terms_.empty() && !terms_[0].fill;
  if (starts_the_sum) {
    rows_[0].load(row, sum.data());
  } else {
    std::ranges::fill(sum, 0.0f);
  }
  scratch.resize(sum.size());
  for (size_t t = starts_the_sum ? 1 : 0; t < terms_.size(); ++t) {
    rows_[t].load(row, scratch.data());
    if (const std::optional<float> fill = terms_[t].fill) {
      const auto filled = [with = *fill, where = terms_[t].where](float old, float value) {
        return (value > 0) == where ? with : old;
      };
      std::ranges::transform(sum, scratch, sum.begin(), filled);
    } else {
      std::ranges::transform(sum, scratch, sum.begin(), std::plus());
    }
  }
}

Band::Band(int64_t batch, int64_t keys, int64_t offset)
    : offsets(batch, static_cast<int32_t>(offset)), lengths(batch, static_cast<int32_t>(keys)) {}

Keys Band::seen_by(int64_t sequence, int64_t first, int64_t last) const {
  Keys keys = {0, lengths[sequence]};
  if (left >= 0) keys.begin = std::max(keys.begin, offsets[sequence] + last - left);
  if (right >= 0) keys.end = std::min(keys.end, offsets[sequence] + first + right + 1);
  return keys;
}

Masking::Masking(std::vector<Term> terms, Band band, const Shape& scores,
                 const std::function<float()>& bound)
    : terms_(std::move(terms)), band_(std::move(band)), scores_(scores) {
  if (terms_.empty() || size_of(scores) == 0) return;
  merge_repeats();
  scan();
  const auto is_sunk = [](const Row& row) { return row.top < -kBeyondAnyScore; };
  if (band_.future_is_finite && band_.right == 0 && std::ranges::any_of(rows_, is_sunk)) {
    make_future_a_term();
    merge_repeats();
    scan();
  }
  if (std::ranges::any_of(rows_, &Row::is_mild)) {
    // The margin is for the rounding of the scores and of their bound.
    const float gap = (2.1f * bound()) + kUnderflow;
    if (gap < gap_) {
      gap_ = gap;
      scan();
    }
  }
  narrow();
}

void Masking::merge_repeats() {
  const bool one_band = are_equal(band_.offsets) && are_equal(band_.lengths);
  distinct_ = {one_band ? 1 : scores_[0], 1, 1, scores_[3]};
  for (Term& term : terms_) {
    term.values = without_repeats(term.values);
    if (term.values.extent(2) > 1 && has_equal_rows(term.values))
      term.values = term.values.sliced(2, 0, 1);
    distinct_ = broadcast(distinct_, term.values.shape());
  }
  for (Term& term : terms_) term.values = term.values.expanded(distinct_);
}

void Masking::scan() {
  const TermRows sums(terms_);
  rows_.resize(size_of(distinct_) / distinct_[3]);
  in_parallel(std::ssize(rows_), distinct_[3], [&](int64_t begin, int64_t end) {
    std::vector<float> mask(distinct_[3]);
    std::vector<float> scratch;
    for (int64_t r = begin; r < end; ++r) {
      sums.load(r, mask, scratch);
      rows_[r] = scan_row(r, mask);
    }
  });
}

// A sum rounds by a part of its size, so a low top is doubled. One near the lowest float then hides
// nothing, and its row stays the mean that ONNX Runtime gives.
float Masking::floor_under(float top) const { return (2 * std::min(top, 0.0f)) - gap_; }

Masking::Row Masking::scan_row(int64_t row, const std::vector<float>& mask) const {
  const int64_t query = row % distinct_[2];
  const Keys seen =
      band_.seen_by(sequence_of(row), query, distinct_[2] == 1 ? scores_[2] - 1 : query);
  const float* const values = mask.data();
  float top = kHidden;
#pragma omp simd reduction(max : top)
  for (int64_t j = seen.begin; j < seen.end; ++j) top = values[j] > top ? values[j] : top;

  const float floor = floor_under(top);
  Keys kept = {0, std::ssize(mask)};
  while (!kept.empty() && values[kept.end - 1] <= floor) --kept.end;
  while (!kept.empty() && values[kept.begin] <= floor) ++kept.begin;
  const float low = (2 * std::min(top, 0.0f)) - kWorthABound;
  int32_t non_zero = 0;
  int32_t mild = 0;
  for (int64_t j = kept.begin; j < kept.end; ++j) {
    non_zero |= static_cast<int32_t>(values[j] != 0);
    mild |= static_cast<int32_t>(values[j] > floor) & static_cast<int32_t>(values[j] < low);
  }
  return {kept, top, non_zero == 0, mild != 0};
}

// Where all of a row's past has the lowest float, its future ties with that, and gets weight too.
void Masking::make_future_a_term() {
  const int64_t queries = scores_[2];
  List<Number> is_future(queries + scores_[3]);
  std::fill(
      is_future.begin() + std::min<int64_t>(queries + band_.offsets[0], std::ssize(is_future)),
      is_future.end(), 1);
  const Tensor future = tensor_of(is_future, kBool, {std::ssize(is_future)})
                            .with(Layout(scores_, {0, 0, -1, 1}, queries - 1));
  const auto first_added = std::ranges::find_if(terms_, [](const Term& t) { return !t.fill; });
  terms_.insert(first_added, {future, std::numeric_limits<float>::lowest(), true});
  band_.right = -1;
}

void Masking::narrow() {
  std::vector<int32_t> ends(distinct_[0]);
  int64_t left = 0;
  int64_t right = 0;
  for (int64_t r = 0; r < std::ssize(rows_); ++r) {
    const Keys kept = rows_[r].kept;
    if (kept.empty()) continue;
    const int64_t sequence = sequence_of(r);
    const int64_t position = band_.offsets[sequence] + (r % distinct_[2]);
    ends[sequence] = std::max(ends[sequence], static_cast<int32_t>(kept.end));
    left = std::max(left, position - kept.begin);
    right = std::max(right, kept.end - 1 - position);
  }
  for (size_t b = 0; b < band_.lengths.size(); ++b)
    band_.lengths[b] = std::min(band_.lengths[b], ends[b % ends.size()]);
  if (distinct_[2] > 1) {
    const auto [earliest, latest] = std::ranges::minmax(band_.offsets);
    const auto tighten = [](int64_t& side, int64_t needed, int64_t whole) {
      if (needed < whole && (side < 0 || needed < side)) side = needed;
    };
    tighten(band_.left, left, latest + scores_[2] - 1);
    tighten(band_.right, right, std::ranges::max(band_.lengths) - 1 - earliest);
  }
  for (int64_t r = 0; r < std::ssize(rows_) && band_suffices_; ++r)
    band_suffices_ = is_described(r);
}

bool Masking::is_described(int64_t row) const {
  const int64_t sequence = sequence_of(row);
  const int64_t first = row % distinct_[2];
  const int64_t last = distinct_[2] == 1 ? scores_[2] - 1 : first;
  const Keys any = {band_.seen_by(sequence, first, first).begin,
                    band_.seen_by(sequence, last, last).end};
  const Row& r = rows_[row];
  return any.empty() || (r.is_zero && r.kept.begin <= any.begin && any.end <= r.kept.end);
}

std::vector<int32_t> Masking::starts() const {
  std::vector<int32_t> starts;
  if (rows_.empty() || std::ssize(rows_) != distinct_[0] ||
      !std::ranges::all_of(rows_, &Row::is_zero))
    return starts;
  for (size_t b = 0; b < band_.lengths.size(); ++b)
    starts.push_back(static_cast<int32_t>(rows_[b % rows_.size()].kept.begin));
  return starts;
}

Tensor Masking::mask() const {
  const bool is_cheap = distinct_[1] == 1 && size_of(distinct_) <= kLargestCopy;
  const Term& first = terms_.front();
  if (terms_.size() == 1 && is_attncs_own(first) && (first.fill || !is_cheap))
    return without_repeats(first.values).with_dense_rows();

  Tensor result = Tensor::allocated(kF32, distinct_);
  const Rows written(result);
  const TermRows sums(terms_);
  in_parallel(written.count(), written.width(), [&](int64_t begin, int64_t end) {
    std::vector<float> mask(written.width());
    std::vector<float> scratch;
    for (int64_t r = begin; r < end; ++r) {
      sums.load(r, mask, scratch);
      const auto hidden = [floor = floor_under(rows_[r].top)](float value) {
        return value <= floor ? kHidden : value;
      };
      std::ranges::transform(mask, reinterpret_cast<float*>(written[r]), hidden);
    }
  });
  return result;
}

}  // namespace attnc::ort
