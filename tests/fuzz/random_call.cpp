#include "tests/fuzz/random_call.h"

#include <fmt/format.h>

#include <cmath>
#include <stdexcept>
#include <utility>

#include "runtime/base/range.h"
#include "runtime/base/tensor.h"
#include "tests/fuzz/scene.h"

namespace attnc::test {

Scene::Scene(std::span<const uint8_t> bytes) : bytes_(bytes), allows_faults_(pick(0, 3) != 0) {}

int64_t Scene::pick(int64_t low, int64_t high) {
  if (bytes_.empty() || high <= low) return low;
  return low + (std::exchange(bytes_, bytes_.subspan(1)).front() % (high - low + 1));
}

bool Scene::is_fault() {
  const bool fault = allows_faults_ && pick(0, 255) >= 242;
  has_fault_ = has_fault_ || fault;
  return fault;
}

attnc_tensor Scene::allocate(Memory& memory, attnc_dtype type, Shape shape, double deviation) {
  if (is_fault()) {
    int64_t& extent = shape.at(pick(0, 3));
    extent = pick({extent, extent + 1, std::max<int64_t>(extent - 1, 0), int64_t{1}});
    type = sometimes() ? runtime::i32(pick(ATTNC_F32, ATTNC_BOOL)) : type;
  }
  const Layout layout = pick({Layout::bhsd, Layout::bshd, Layout::padded, Layout::reversed});
  return deviation == 0 ? memory.poisoned(type, shape, layout)
                        : memory.normal(type, shape, layout, deviation);
}

attnc_tensor Scene::misdescribed(attnc_tensor t) {
  if (!is_fault()) return t;
  const int64_t axis = pick(0, 3);
  switch (pick(0, 6)) {
    case 0: return {};
    case 1: t.data = nullptr; break;
    case 2:
      t.data = static_cast<char*>(t.data) + (runtime::element_size(t.dtype) > 1 ? 1 : 0);
      break;
    case 3: t.dtype = pick({0, -1, ATTNC_Q4_0 + 1, INT32_MAX}); break;
    case 4:
      t.shape[axis] = pick({int64_t{-1}, INT64_MIN, INT64_MAX, runtime::kMaxExtent + 1});
      break;
    case 5: t.strides[axis] = pick({INT64_MIN, INT64_MAX, int64_t{1} << 57}); break;
    default: t.strides[axis] = t.strides[axis] > 0 ? 0 : t.strides[axis];
  }
  return t;
}

attnc_tensor Scene::input(attnc_dtype type, Shape shape, double deviation) {
  return misdescribed(allocate(inputs, type, shape, deviation));
}

attnc_tensor Scene::output(attnc_dtype type, Shape shape) {
  return misdescribed(written_.emplace_back(allocate(outputs, type, shape, 0)));
}

const int32_t* Scene::list(int64_t count, int64_t low, int64_t high) {
  std::vector<int32_t> values((2 * count) + 8, runtime::i32(low));
  for (int32_t& value : std::span(values).first(count)) value = runtime::i32(pick(low, high));
  int32_t& one = values[pick(0, count - 1)];
  one = or_fault(one, {runtime::i32(low - 1), runtime::i32(high + 1), INT32_MIN, INT32_MAX});
  return inputs.copy(values);
}

const int32_t* Scene::starts(int64_t sequences, int64_t total) {
  std::vector<int32_t> values(sequences + 8, runtime::i32(total));
  for (int64_t b = 0; b < sequences; ++b)
    values[b] = b == 0 ? 0 : runtime::i32(pick(values[b - 1], total));
  int32_t& one = values[pick(0, sequences)];
  one = or_fault(one, {-1, 0, one + 1, INT32_MIN, INT32_MAX});
  return inputs.copy(values);
}

const float* Scene::reals(int64_t count, float size) {
  std::vector<float> values(count + 1);
  for (float& value : values) value = size * static_cast<float>(pick(-4, 4)) / 4;
  values[0] = or_fault(values[0], {NAN, INFINITY, -INFINITY});
  return inputs.copy(values);
}

Options Scene::options() {
  Options options;
  options.threads = or_fault<int64_t>(pick(0, 3), {-1, 1025, INT64_MIN});
  options.target = or_fault<const char*>(nullptr, {"", "x86-64", "arm64", "mips"});
  options.arithmetic = or_fault<const char*>(
      pick<const char*>({nullptr, nullptr, "f32", "bf16", "i16", "i8"}), {"", "i4"});
  vary_size(options);
  return options;
}

bool Scene::answers(const std::function<attnc_status()>& call) {
  inputs.freeze();
  const attnc_status status = call();
  if (status != ATTNC_OK && (!has_fault_ || status > ATTNC_OUT_OF_MEMORY))
    throw std::logic_error(fmt::format("refused with status {}: {}", +status, attnc_last_error()));
  for (attnc_tensor t : written_) {
    if (status != ATTNC_OK) t.shape[0] = 0;  // so that every byte counts as outside it
    if (outputs.stray_writes(t) != 0) throw std::logic_error("a write outside the output");
  }
  return status == ATTNC_OK;
}

void Scene::require_close(reference::Distance distance, double tolerance, std::string_view what) {
  distance.add(1, 1);  // A result may be a single number that nearly cancels.
  if (distance.relative() > tolerance)
    throw std::logic_error(fmt::format("{} is off by {}", what, distance.relative()));
}

bool random_call(std::span<const uint8_t> bytes) {
  Scene scene(bytes);
  return scene.pick({call_attention, call_attention, call_backward, call_backward, call_weights,
                     call_statistics, call_merge, call_layer, call_layer})(scene);
}

}  // namespace attnc::test
