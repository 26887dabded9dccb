// Times runs of launches, on the CPU or on a GPU.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/operator.h"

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

namespace tilewright::cuda {

/// For laps that launch into `launch.stream`, whose device must be current whenever this is used.
tune::Stopwatch stopwatch(const Launch& launch, bool flush_instruction_cache);

/// Enqueues a kernel that runs through more code than any SM's instruction caches hold.
void evict_instructions(const Launch& launch);

}  // namespace tilewright::cuda
