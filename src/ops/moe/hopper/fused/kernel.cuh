// A whole expert layer in one persistent kernel. Up to a thousand tokens or so, a layer is a read
// of its weights, and separate launches would each let memory run dry. Here the tiles of both
// products are one queue, and all else happens behind the stream of weights:
//
//     weight loader           | up tiles ...                | down tiles ...          |
//     row loaders                      | tokens ...            | hidden values ...    |
//     consumers       | count | sort   | MMAs, gate ...         | MMAs ...              | sum |
//
// docs/kernels/moe.md explains the design.
#pragma once

#include "ops/moe/hopper/fused/epilogue.cuh"
#include "ops/moe/hopper/fused/row_loaders.cuh"
#include "ops/moe/hopper/fused/sorter.cuh"
#include "ops/moe/hopper/fused/weight_loader.cuh"
#include "ops/moe/hopper/fused/weighted_sum.cuh"

namespace tilewright::cuda::fused_moe {

/// Returns how many workers ran out of tiles before this one.
template <class C>
TW_DEVICE int multiply_tiles(const Params& params, int warp) {
  Stages stages(params);
  int down_tiles = 0;
  Tile tile;
  for (unsigned n = 0;; ++n) {
    tile = barriers().take(n);
    if (tile.rows == 0) break;
    Sums<C> sums;
    TW_UNROLL for (auto& slab : sums) ptx::discard(slab.values);
    Mainloop<C>(stages, warp / 4).run(tile.rows, params.tilings[tile.product].k_blocks, sums);
    Epilogue<C>(params, tile, stages.start(), warp).run(sums);
    stages.release();
    if (tile.product == kUp) {
      sync_consumers();
      if (threadIdx.x == 0) report(params.progress->up_tiles_done[tile.expert]);
    } else {
      ++down_tiles;
    }
  }
  sync_consumers();
  if (threadIdx.x == kConsumerThreads - 32) report(params.progress->down_tiles_done, down_tiles);
  return tile.column;
}

template <class C>
TW_DEVICE void produce(const Params& params, int warp) {
  if (warp == 0) return WeightLoader<C>(params).run();
  if (warp <= kGatherers) return gather_rows<C>(params, warp - 1);
  if (blockIdx.x == 0) clear_counts(params);
  if constexpr (C::kFloat8) load_factors<C>(params);
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ Params params) {
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == kConsumerWarps) {
    barriers().init<C>(lane_index());
    for (const CUtensorMap& map : params.weights) ptx::prefetch_tensor_map(map);
  }
  if (warp < kConsumerWarps) Experts(params).clear();
  __syncthreads();
  ptx::pdl_wait();

  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<56>();
    produce<C>(params, warp - kConsumerWarps);
  } else {
    ptx::claim_registers<224>();
    Sorter<C>(params, warp).run();
    sum_results<typename C::Value>(params, /*summer=*/multiply_tiles<C>(params, warp), warp);
  }
}

}  // namespace tilewright::cuda::fused_moe
