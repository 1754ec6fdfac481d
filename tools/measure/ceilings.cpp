#include "tools/measure/ceilings.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

namespace attnc::tools {
namespace {

// Twelve independent sums fill two FMA pipes with a latency of five, and fit in 16 registers.
constexpr int kChains = 12;
constexpr int64_t kRounds = 4'000'000;

// Several streams at once keep more of memory's requests in flight than one does.
constexpr size_t kStreams = 4;
constexpr size_t kStreamBytes = size_t{128} << 20;

using Vector4 [[gnu::vector_size(16)]] = float;
using Vector8 [[gnu::vector_size(32)]] = float;
using Vector16 [[gnu::vector_size(64)]] = float;

template <class Vector>
struct Loops {
  static constexpr int kLanes = sizeof(Vector) / sizeof(float);

  [[gnu::always_inline]] static float multiply_add(float seed) {
    Vector sums[kChains];  // NOLINT(modernize-avoid-c-arrays)
    for (Vector& sum : sums) sum = Vector{} + seed++;
    for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
      for (Vector& sum : sums) sum = (sum * 0.5f) + seed;
    }
    for (const Vector& sum : sums) seed += sum[0] + sum[kLanes - 1];
    return seed;
  }

  [[gnu::always_inline]] static float read(const char* data, size_t size) {
    Vector sums[kStreams] = {};  // NOLINT(modernize-avoid-c-arrays)
    for (size_t at = 0; at + sizeof(Vector) <= size; at += sizeof(Vector)) {
#pragma GCC unroll 16
      for (size_t stream = 0; stream < kStreams; ++stream) {
        Vector loaded;
        std::memcpy(&loaded, data + (stream * kStreamBytes) + at, sizeof(loaded));
        sums[stream] += loaded;
      }
    }
    float total = 0;
    for (const Vector& sum : sums) total += sum[0] + sum[kLanes - 1];
    return total;
  }
};

[[gnu::target("avx512f")]] float multiply_add_16(float seed) {
  return Loops<Vector16>::multiply_add(seed);
}
[[gnu::target("avx2,fma")]] float multiply_add_8(float seed) {
  return Loops<Vector8>::multiply_add(seed);
}
float multiply_add_4(float seed) { return Loops<Vector4>::multiply_add(seed); }
[[gnu::target("avx512f")]] float read_16(const char* data, size_t size) {
  return Loops<Vector16>::read(data, size);
}
[[gnu::target("avx2")]] float read_8(const char* data, size_t size) {
  return Loops<Vector8>::read(data, size);
}
float read_4(const char* data, size_t size) { return Loops<Vector4>::read(data, size); }

struct Probes {
  int lanes;
  float (*multiply_add)(float);
  float (*read)(const char*, size_t);
};

const Probes& probes_for(abi::Target target) {
  static constexpr auto kByTarget = std::to_array<Probes>(
      {{4, multiply_add_4, read_4}, {8, multiply_add_8, read_8}, {16, multiply_add_16, read_16}});
  return kByTarget.at(static_cast<size_t>(std::min(target, abi::Target::avx512)));
}

// Compilers would merge the chains of such constant work, so these loops are written as assembly.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ATTNC_CHAINS(name, features, Vector, instructions)            \
  [[gnu::target(features)]] float name(float seed) {                  \
    Vector sums[kChains] = {}; /* NOLINT(modernize-avoid-c-arrays) */ \
    const Vector operand = Vector{} + seed;                           \
    Vector product;                                                   \
    for (int64_t round = 0; round < kRounds; ++round) {               \
      _Pragma("GCC unroll 16") for (Vector& sum : sums) asm volatile( \
          instructions : "+v"(sum), "=&v"(product) : "v"(operand));   \
    }                                                                 \
    return sums[0][0];                                                \
  }
// NOLINTEND(bugprone-macro-parentheses)
ATTNC_CHAINS(i16_8, "avx2", Vector8, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0")
ATTNC_CHAINS(i16_16, "avx512f", Vector16, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0")
ATTNC_CHAINS(i16_vnni, "avx512f", Vector16, "vpdpwssd %2, %2, %0")
ATTNC_CHAINS(i8_vnni, "avx512f", Vector16, "vpdpbusd %2, %2, %0")
ATTNC_CHAINS(bf16_16, "avx512f", Vector16, "vdpbf16ps %2, %2, %0")
#undef ATTNC_CHAINS

auto multiply_add_for(abi::Target target, abi::Arithmetic arithmetic) {
  switch (arithmetic) {
    case abi::Arithmetic::f32: return probes_for(target).multiply_add;
    case abi::Arithmetic::bf16: return bf16_16;
    case abi::Arithmetic::i8: return i8_vnni;
    default:
      if (target == abi::Target::avx2) return i16_8;
      return target == abi::Target::avx512 ? i16_16 : i16_vnni;
  }
}

template <class Work>
double best_seconds(int threads, int attempts, Work work) {
  std::chrono::duration<double> best(1e9);
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> team(threads);
      for (int t = 0; t < threads; ++t) {
        team[t] = std::jthread([&, t] { [[maybe_unused]] const volatile float kept = work(t); });
      }
    }
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

}  // namespace

double measure_peak(abi::Target target, int threads, abi::Arithmetic arithmetic) {
  const auto multiply_add = multiply_add_for(target, arithmetic);
  const double seconds =
      best_seconds(threads, 40, [&](int t) { return multiply_add(static_cast<float>(t)); });
  const int terms = probes_for(target).lanes * per_word(arithmetic);
  return 2.0 * kRounds * kChains * terms * threads / seconds / 1e9;
}

double measure_bandwidth(abi::Target target, int threads) {
  constexpr size_t kLine = 64;
  const std::vector<char> memory((kStreams * kStreamBytes) + kLine, 0x3F);
  const char* const data = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % kLine);
  const size_t share = kStreamBytes / threads / kLine * kLine;
  const double seconds = best_seconds(
      threads, 15, [&](int t) { return probes_for(target).read(data + (t * share), share); });
  return static_cast<double>(kStreams * share * threads) / seconds / 1e9;
}

}  // namespace attnc::tools
