// Workspace may hold anything, so the words through which workers claim items are zeroed first. A
// kernel does it because, unlike a memset, it lets the launches on both sides of it overlap.
#include "cuda/attention/planning/planning.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"

namespace tilewright::cuda::planning {
namespace {

__global__ void reset_kernel(hopper::Plan* plan) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  plan->claimed = 0;
  plan->ready = 0;
}

}  // namespace

void reset_counter(hopper::Plan* plan, const Launch& launch) {
  launch_kernel(reset_kernel, {.threads = 1, .starts_early = true}, launch, plan);
}

}  // namespace tilewright::cuda::planning
