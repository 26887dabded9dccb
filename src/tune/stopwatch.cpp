#include "tune/stopwatch.h"

#include <chrono>

namespace tilewright::tune {
namespace {

/// Runs through more code than a core's first-level and decoded-instruction caches hold.
[[gnu::noinline]] void evict_instructions() { asm volatile(".rept 131072\nnop\n.endr"); }

double microseconds_of(const Lap& lap, bool flush_instruction_cache) {
  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double, std::micro> total{};
  for (int launch = 0; launch < lap.launches; ++launch) {
    if (flush_instruction_cache) evict_instructions();
    const Clock::time_point start = Clock::now();
    lap.launch();
    total += Clock::now() - start;
  }
  return total.count() / lap.launches;
}

}  // namespace

Stopwatch cpu_stopwatch(bool flush_instruction_cache) {
  return [flush_instruction_cache](std::span<const Lap> laps) {
    std::vector<double> times;
    for (const Lap& lap : laps) times.push_back(microseconds_of(lap, flush_instruction_cache));
    return times;
  };
}

}  // namespace tilewright::tune
