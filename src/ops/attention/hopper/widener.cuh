// A second producer warpgroup, which converts fp8 KV blocks to 16 bits in shared memory. The GEMMs
// then keep fp32 accumulators and 16-bit P, where Hopper's fp8 MMA would lose a lone key among
// 128k.
#pragma once

#include "cuda/tile/float8.cuh"
#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/storage.cuh"

namespace tilewright::cuda::hopper {

/// A thread takes whole rows, which under the swizzle avoids bank conflicts.
template <class Element, bool IsE4M3, class Narrow, class Wide>
TW_DEVICE void widen_row(const Narrow& from, Wide& to, int row) {
  constexpr int kBatch = 4;  // Loads in flight.
  TW_NO_UNROLL for (int first = 0; first < Narrow::kColumns; first += 8 * kBatch) {
    uint4 stored[kBatch];
    TW_UNROLL for (int i = 0; i < kBatch; ++i) stored[i] = from.chunk(row, first + (8 * i));
    TW_UNROLL for (int i = 0; i < kBatch; ++i) {
      to.chunk(row, (2 * first) + (16 * i)) = widen<Element, IsE4M3>(stored[i].x, stored[i].y);
      to.chunk(row, (2 * first) + (16 * i) + 8) = widen<Element, IsE4M3>(stored[i].z, stored[i].w);
    }
  }
}

/// The work of two warps, for K or for V.
template <Config C, class Element, class Narrow, class Wide>
TW_DEVICE void widen_kv_blocks(const Params& params, TileRing& ring,
                               Pipeline<Narrow, C.stages> from, Pipeline<Wide, C.stages> to) {
  constexpr int kThreads = 64;
  const bool is_e4m3 = params.problem.k.dtype == DType::kFloat8E4M3;
  for_each_tile(ring, [&](const Tile& tile, unsigned) {
    TW_NO_UNROLL for (int kv_block = tile.kv_blocks; kv_block > 0; --kv_block) {
      const Narrow& narrow = from.wait_until_full();
      Wide& wide = to.wait_until_empty();
      TW_NO_UNROLL for (int row = threadIdx.x % kThreads; row < C.keys; row += kThreads) {
        is_e4m3 ? widen_row<Element, true>(narrow, wide, row)
                : widen_row<Element, false>(narrow, wide, row);
      }
      ptx::fence_async_proxy();
      __syncwarp();
      from.template release<1>(/*warp=*/0);  // Both warps arrive, each as one reader.
      to.full().arrive(lane_index() == 0);
      to.advance();
    }
  });
}

template <Config C, class Element>
TW_DEVICE void run_widener(const Params& params, Storage<C>& storage, int warp) {
  // V is the lighter work, so it shares a warp scheduler with the consumer warp that decode uses.
  if (warp < 2) {
    widen_kv_blocks<C, Half>(params, storage.ring, storage.arriving_values(),
                             Pipeline(storage.v, storage.v_barriers));
  } else {
    widen_kv_blocks<C, Element>(params, storage.ring, storage.arriving_keys(),
                                Pipeline(storage.k, storage.k_barriers));
  }
}

}  // namespace tilewright::cuda::hopper
