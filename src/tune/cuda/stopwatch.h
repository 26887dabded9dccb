// Timing on a GPU.
#pragma once

#include "core/operator.h"
#include "tune/stopwatch.h"

namespace tilewright::cuda {

/// For laps that launch into `launch.stream`, whose device must be current whenever this is used.
tune::Stopwatch stopwatch(const Launch& launch, bool flush_instruction_cache);

/// Enqueues a kernel that runs through more code than any SM's instruction caches hold.
void evict_instructions(const Launch& launch);

}  // namespace tilewright::cuda
