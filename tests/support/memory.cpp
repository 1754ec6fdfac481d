#include "tests/support/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <new>
#include <string>
#include <utility>

#include "runtime/base/tensor.h"
#include "tests/support/gpu.h"
#include "tools/formats/array.h"
#include "tools/reference/elements.h"

namespace attnc::test {

constexpr size_t kPage = 4096;

void* Memory::bytes(size_t size) { return scattered(1, size, 0); }

void* Memory::scattered(int64_t runs, size_t size, size_t stride) {
  const auto whole_pages = [](size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; };
  const size_t span = ((runs - 1) * stride) + size;
  const size_t usable = whole_pages(span);
  const size_t total = usable + (2 * kPage);
  void* const mapping =
      mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  char* const first = static_cast<char*>(mapping) + kPage;
  Block block = {
      {mapping, [total](void* start) { munmap(start, total); }}, {}, first + usable - span, span};
  for (int64_t run = 0; run < runs; ++run) {
    const size_t start = usable - span + (run * stride);
    const size_t begin = start / kPage * kPage;
    const size_t length = whole_pages(start + size) - begin;
    mprotect(first + begin, length, PROT_READ | PROT_WRITE);
    std::memset(first + begin, 0xFF, length);
    block.shared.push_back(share_with_gpu(first + begin, length));
  }
  return blocks_.emplace_back(std::move(block)).data;
}

attnc_tensor Memory::poisoned(attnc_dtype type, Shape shape, Layout layout) {
  const auto [batch, heads, length, dim] = shape;
  attnc_tensor t = layout == Layout::bshd ? attnc_bshd(nullptr, type, batch, length, heads, dim)
                                          : attnc_bhsd(nullptr, type, batch, heads, length, dim);
  const int64_t size = tools::size_of(type);
  const int64_t row = runtime::row_bytes(t) / size;
  if (layout == Layout::padded) {
    t.strides[2] = row + 3;
    t.strides[1] = (length * t.strides[2]) + 1;
    t.strides[0] = (heads * t.strides[1]) + 5;
  }
  const bool empty = std::ranges::count(shape, 0) > 0;
  const int64_t span =
      empty ? 0 : reference::index_of(t, batch - 1, heads - 1, length - 1, 0) + row;
  t.data = bytes(span * size);
  if (layout == Layout::reversed && !empty) {
    t.data = slice(t, 2, length - 1, 1).data;
    t.strides[2] = -t.strides[2];
  }
  return t;
}

attnc_tensor Memory::normal(attnc_dtype type, Shape shape, Layout layout, double deviation) {
  const attnc_tensor t = poisoned(type, shape, layout);
  if (runtime::is_blocked(type)) {
    for_each_index(runtime::shape_like(t, 1).data(), [&](int64_t b, int64_t h, int64_t i, int64_t) {
      reference::randomise_blocks(runtime::row_of(t, b, h, i), type, shape[3], random_);
    });
    return t;
  }
  std::normal_distribution<float> draw;
  fill(t, [&](auto...) { return deviation * draw(random_); });
  return t;
}

void Memory::freeze() const {
  for (const Block& block : blocks_) {
    const size_t skipped = reinterpret_cast<uintptr_t>(block.data) % kPage;
    mprotect(block.data - skipped, block.size + skipped, PROT_READ);
  }
}

int64_t Memory::stray_writes(const attnc_tensor& t) const {
  const char* const data = static_cast<const char*>(t.data);
  for (const Block& block : blocks_) {
    if (data < block.data || data >= block.data + block.size) continue;
    std::string copy(block.data, block.size);
    const int64_t size = tools::size_of(t.dtype);
    const Shape units = runtime::shape_like(t, runtime::row_bytes(t) / size);
    for_each_index(units.data(), [&](auto... index) {
      copy.replace((data - block.data) + (reference::index_of(t, index...) * size), size, size,
                   '\xFF');
    });
    return std::ssize(copy) - std::ranges::count(copy, '\xFF');
  }
  return 0;
}

void fill(const attnc_tensor& t,
          const std::function<double(int64_t, int64_t, int64_t, int64_t)>& value) {
  for_each_index(t.shape, [&](auto... index) {
    reference::store(t.data, t.dtype, reference::index_of(t, index...), value(index...));
  });
}

void fill(const attnc_tensor& t, double value) {
  fill(t, [=](auto...) { return value; });
}

std::vector<double> values_of(const attnc_tensor& t) {
  std::vector<double> values;
  for_each_index(t.shape, [&](auto... index) { values.push_back(reference::at(t, index...)); });
  return values;
}

attnc_tensor slice(attnc_tensor t, int axis, int64_t begin, int64_t count) {
  if (!t.data) return t;
  t.data = static_cast<char*>(t.data) + (begin * t.strides[axis] * tools::size_of(t.dtype));
  t.shape[axis] = count;
  return t;
}

}  // namespace attnc::test
