#include "tune/stopwatch.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace tilewright::tune {
namespace {

/// Runs through more code than a core's first-level and decoded-instruction caches hold.
[[gnu::noinline]] void evict_instructions() { asm volatile(".rept 131072\nnop\n.endr"); }

/// The median, since another process may take the core for far longer than a launch lasts.
double microseconds_of(const Lap& lap, bool flush_instruction_cache) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times(lap.launches);
  for (double& time : times) {
    if (flush_instruction_cache) evict_instructions();
    const Clock::time_point start = Clock::now();
    lap.launch();
    time = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  }
  return median(std::move(times));
}

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Stopwatch cpu_stopwatch(bool flush_instruction_cache) {
  return [flush_instruction_cache](std::span<const Lap> laps) {
    std::vector<double> times;
    times.reserve(laps.size());
    for (const Lap& lap : laps) times.push_back(microseconds_of(lap, flush_instruction_cache));
    return times;
  };
}

}  // namespace tilewright::tune
