// The atomic counter of a dynamic persistent tile scheduler, in a workspace that may hold anything.
// A whole warp of each worker calls open(), join(), next() as often as it likes, and leave().
#pragma once

#include "cuda/tile/flag.cuh"
#include "cuda/tile/tile_counter.h"
#include "cuda/tile/warpgroup.cuh"

namespace tilewright::cuda {

class TileCounter {
 public:
  TW_DEVICE TileCounter(TileCounterWords& words, std::uint64_t token, int workers)
      : words_(words), open_(words.open, token), workers_(workers) {}

  /// Only after the previous kernel has ended. Whoever joins also sees CTA 0's earlier writes.
  TW_DEVICE void open() const {
    if (blockIdx.x == 0 && lane_index() == 0) {
      words_.taken = words_.finished = 0;
      open_.raise();
    }
    __syncwarp();
  }

  TW_DEVICE void join() const { open_.wait(/*pause_ns=*/200); }

  /// The first numbers are the workers' own, so that each can start without the counter.
  [[nodiscard]] TW_DEVICE int next() const {
    return workers_ + uniform(lane_index() == 0 ? atomicAdd(&words_.taken, 1) : 0);
  }

  TW_DEVICE void leave() const {
    if (lane_index() == 0 && atomicAdd(&words_.finished, 1) == workers_ - 1) open_.lower();
    __syncwarp();
  }

 private:
  TileCounterWords& words_;
  Flag open_;
  int workers_;
};

}  // namespace tilewright::cuda
