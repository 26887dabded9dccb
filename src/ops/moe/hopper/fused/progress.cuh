// The counts in Progress. Runs and tiles are drawn in order by workers that are running, and each
// waits only for earlier ones. So the kernel cannot deadlock, however few of its CTAs fit the GPU.
#pragma once

#include <cuda/atomic>

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/flag.cuh"
#include "ops/moe/hopper/fused/params.cuh"

namespace tilewright::cuda::fused_moe {

using Count = ::cuda::atomic_ref<int, ::cuda::thread_scope_device>;

TW_DEVICE Flag open_flag(const Params& params) { return {params.progress->open, params.token}; }

/// For one warp of the first CTA.
TW_DEVICE void clear_counts(const Params& params) {
  Progress& progress = *params.progress;
  progress.tiles_taken = progress.runs_taken = progress.runs_done = progress.down_tiles_done = 0;
  TW_NO_UNROLL for (int first = 0; first < params.experts(); first += 32) {
    progress.up_tiles_done[first + lane_index()] = 0;
  }
  __syncwarp();
  if (lane_index() == 0) open_flag(params).raise();
}

/// For one thread, after a barrier with all that did the work.
TW_DEVICE void report(int& count, int done = 1) {
  Count(count).fetch_add(done, ::cuda::memory_order_release);
}

/// For a whole warp, whose lanes leave together.
TW_DEVICE void wait_for(int& count, int wanted) {
  while (!__all_sync(kAllLanes, Count(count).load(::cuda::memory_order_relaxed) >= wanted)) {
    __nanosleep(100);
  }
  ptx::invalidate_l1();  // The acquire, which each poll would repeat.
}

}  // namespace tilewright::cuda::fused_moe
