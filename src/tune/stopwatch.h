// Times runs of launches, on the CPU or on a GPU.
#pragma once

#include <functional>
#include <span>
#include <vector>

namespace tilewright::tune {

/// Launches of one kernel, back to back.
struct Lap {
  std::function<void()> launch;
  int launches = 1;
};

/// Runs the laps in order, waits for them, and gives each one's microseconds a launch.
using Stopwatch = std::function<std::vector<double>(std::span<const Lap> laps)>;

Stopwatch cpu_stopwatch(bool flush_instruction_cache);

/// Of at least one value.
double median(std::vector<double> values);

}  // namespace tilewright::tune
