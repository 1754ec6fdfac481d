#include "tools/tune/duel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <string>

namespace attnc::tools {
namespace {

constexpr double kSecondsPerSample = 0.008;

/// Indexed [round][workload].
using Samples = std::vector<Verdict::Seconds>;

Verdict judge(const Samples& samples, size_t workloads) {
  Verdict verdict;
  for (size_t first = 0; first < samples.size(); first += workloads) {
    double product = 1;
    for (size_t i = first; i < first + workloads; ++i)
      product *= samples[i].champion / samples[i].challenger;
    verdict.ratios.add(std::pow(product, 1.0 / static_cast<double>(workloads)));
  }
  for (size_t w = 0; w < workloads; ++w) {
    std::vector<double> champion;
    std::vector<double> challenger;
    for (size_t i = w; i < samples.size(); i += workloads) {
      champion.push_back(samples[i].champion);
      challenger.push_back(samples[i].challenger);
    }
    verdict.medians.push_back({median(champion), median(challenger)});
  }
  return verdict;
}

Samples sample(const Duel& duel, const LoadedLibrary& champion, const LoadedLibrary& challenger) {
  std::vector<std::array<Trial, 2>> trials;
  for (Workload* workload : duel.workloads) {
    workload->check(challenger, duel.threads);
    trials.push_back(
        {workload->prepare(champion, duel.threads), workload->prepare(challenger, duel.threads)});
  }
  Samples samples;
  for (size_t round = 0; round < duel.rounds; ++round) {
    for (const auto& pair : trials) {
      // The library that runs second finds the caches warmer, so the order alternates.
      std::array<double, 2> seconds{};
      for (const size_t who : {round % 2, 1 - (round % 2)})
        seconds.at(who) = time_calls(pair.at(who).run, kSecondsPerSample);
      samples.push_back({seconds[0], seconds[1]});
    }
    if (compiler::Clock::now() > duel.last_round_by ||
        judge(samples, trials.size()).ratios.is_hopeless())
      break;
  }
  return samples;
}

}  // namespace

void Ratios::add(double ratio) { sorted_.insert(std::ranges::upper_bound(sorted_, ratio), ratio); }

double Ratios::median() const { return tools::median(sorted_); }

bool Ratios::is_hopeless() const {
  const auto n = static_cast<double>(rounds());
  return median() < 1 - (0.3 / (n * n)) && (rounds() < 12 || median() < 0.99);
}

bool Ratios::is_clearly_above(double gain) const {
  // By chance alone, wins have a mean of n / 2 and a deviation of sqrt(n) / 2.
  const auto n = static_cast<double>(rounds());
  const auto wins = static_cast<double>(sorted_.end() - std::ranges::upper_bound(sorted_, 1.0));
  return median() >= gain && wins - 0.5 >= (n + (1.645 * std::sqrt(n))) / 2;
}

Verdict Duel::run(const LoadedLibrary& champion, const LoadedLibrary& challenger) const {
  const std::string bytes = compiler::Child([&] {
                              const Samples samples = sample(*this, champion, challenger);
                              return std::string(reinterpret_cast<const char*>(samples.data()),
                                                 samples.size() * sizeof(samples[0]));
                            }).wait(deadline);
  Samples samples(bytes.size() / sizeof(Verdict::Seconds));
  std::memcpy(samples.data(), bytes.data(), bytes.size());
  return judge(samples, workloads.size());
}

}  // namespace attnc::tools
