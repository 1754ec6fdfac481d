#include "tools/measure/ceilings.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <string>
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

struct Probe {
  int lanes;
  abi::Arithmetic arithmetic;
  abi::Form form;
  float (*multiply_add)(float);
  float (*read)(const char*, size_t) = nullptr;  ///< Only those of f32 have one.
};

const Probe& probe_for(abi::Target id, abi::Arithmetic arithmetic) {
  using enum abi::Arithmetic;
  using enum abi::Form;
  static constexpr auto kProbes = std::to_array<Probe>({{4, f32, separate, multiply_add_4, read_4},
                                                        {8, f32, fused, multiply_add_8, read_8},
                                                        {8, i16, separate, i16_8},
                                                        {16, f32, fused, multiply_add_16, read_16},
                                                        {16, bf16, fused, bf16_16},
                                                        {16, i16, separate, i16_16},
                                                        {16, i16, fused, i16_vnni},
                                                        {16, i8, biased, i8_vnni}});
  const abi::TargetRow& target = abi::target_of(id);
  for (const Probe& p : kProbes) {
    if (p.lanes == target.lanes && p.arithmetic == arithmetic && p.form == target.forms[arithmetic])
      return p;
  }
  throw std::logic_error(std::string(target.name) + " lacks a probe of its peak");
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
  const Probe& probe = probe_for(target, arithmetic);
  const double seconds =
      best_seconds(threads, 40, [&](int t) { return probe.multiply_add(static_cast<float>(t)); });
  const int terms = probe.lanes * per_word(arithmetic);
  return 2.0 * kRounds * kChains * terms * threads / seconds / 1e9;
}

double measure_bandwidth(abi::Target target, int threads) {
  constexpr size_t kLine = 64;
  const std::vector<char> memory((kStreams * kStreamBytes) + kLine, 0x3F);
  const char* const data = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % kLine);
  const size_t share = kStreamBytes / threads / kLine * kLine;
  const auto read = probe_for(target, abi::Arithmetic::f32).read;
  const double seconds =
      best_seconds(threads, 15, [&](int t) { return read(data + (t * share), share); });
  return static_cast<double>(kStreams * share * threads) / seconds / 1e9;
}

}  // namespace attnc::tools
