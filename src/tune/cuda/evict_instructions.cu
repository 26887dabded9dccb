// No instruction invalidates the instruction caches, so they are filled with other code instead.
// The largest of them, above L2, holds 128 KiB.
#include "cuda/runtime.h"
#include "tune/stopwatch.h"

namespace tilewright::cuda {
namespace {

constexpr int kInstructions = 16384;  // Of 16 bytes each.
constexpr int kThreads = 128;         // A warp for each of an SM's schedulers.

__global__ void evict_kernel(float* sink) {
  auto value = static_cast<float>(threadIdx.x);
#pragma unroll
  for (int outer = 0; outer < kInstructions / 128; ++outer) {
#pragma unroll
    for (int inner = 0; inner < 128; ++inner) value = fmaf(value, value, value);
  }
  // The value is 0 or infinite by now, but the compiler cannot know that.
  if (value == 1.0F) *sink = value;
}

}  // namespace

void evict_instructions(const Launch& launch) {
  // With all of an SM's shared memory each, no two CTAs share an SM.
  launch_kernel(evict_kernel,
                {.grid = dim3(launch.target.processors),
                 .threads = kThreads,
                 .shared_bytes = launch.target.shared_memory},
                launch, static_cast<float*>(nullptr));
}

}  // namespace tilewright::cuda
