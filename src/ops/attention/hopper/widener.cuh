// A second producer warpgroup, which converts fp8 KV blocks to 16 bits in shared memory. The GEMMs
// then keep fp32 accumulators and 16-bit P, where Hopper's fp8 MMA would lose a lone key among
// 128k.
#pragma once

#include "cuda/tile/float8.cuh"
#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/storage.cuh"

namespace tilewright::cuda::hopper {

/// A warp's threads take the same columns of different rows, which under the swizzle avoids bank
/// conflicts.
template <int Keys, class Element, bool IsE4M3, class Narrow, class Wide>
TW_DEVICE void widen_own_part(const Narrow& from, Wide& to) {
  constexpr int kColumns = Narrow::kColumns * Keys / kWarpgroupThreads;
  constexpr int kBatch = 4;  // Loads in flight.
  const int row = threadIdx.x % Keys;
  const int begin = threadIdx.x % kWarpgroupThreads / Keys * kColumns;
  TW_NO_UNROLL for (int first = begin; first < begin + kColumns; first += 8 * kBatch) {
    uint4 stored[kBatch];
    TW_UNROLL for (int i = 0; i < kBatch; ++i) stored[i] = from.chunk(row, first + (8 * i));
    TW_UNROLL for (int i = 0; i < kBatch; ++i) {
      to.chunk(row, (2 * first) + (16 * i)) = widen<Element, IsE4M3>(stored[i].x, stored[i].y);
      to.chunk(row, (2 * first) + (16 * i) + 8) = widen<Element, IsE4M3>(stored[i].z, stored[i].w);
    }
  }
}

template <Config C, class Element, class Narrow, class Wide>
TW_DEVICE void widen_kv_block(bool is_e4m3, Pipeline<Narrow, C.stages>& from,
                              Pipeline<Wide, C.stages>& to) {
  const Narrow& narrow = from.wait_until_full();
  Wide& wide = to.wait_until_empty();
  is_e4m3 ? widen_own_part<C.keys, Element, true>(narrow, wide)
          : widen_own_part<C.keys, Element, false>(narrow, wide);
  ptx::fence_async_proxy();
  __syncwarp();
  from.template release<1>(/*warp=*/0);  // Every warp arrives, each as one reader.
  to.full().arrive(lane_index() == 0);
  to.advance();
}

/// A panel of fp8 becomes two, which overwrite no later one. A row stays within one warp, and two
/// lanes share it.
template <Config C, class Element, bool IsE4M3>
TW_DEVICE void widen_own_rows(Float8Tail<C>& stage) {
  static_assert(C.keys == kWarpgroupThreads / 2 && C.dim % kPanelColumns == 0);
  auto& wide = reinterpret_cast<SharedTile<C.keys, C.dim>&>(stage);
  const int row = static_cast<int>(threadIdx.x / 32 % 4 * 16) + (lane_index() % 16);
  TW_NO_UNROLL for (int panel = 0; panel < stage.kPanels; ++panel) {
    const int first = (panel * kPanelColumns) + (lane_index() / 16 * kPanelColumns / 2);
    uint4 stored[4];
    TW_UNROLL for (int i = 0; i < 4; ++i) stored[i] = stage.block.chunk(row, first + (8 * i));
    __syncwarp();
    if (2 * first >= C.dim) break;
    TW_UNROLL for (int i = 0; i < 4; ++i) {
      wide.chunk(row, (2 * first) + (16 * i)) = widen<Element, IsE4M3>(stored[i].x, stored[i].y);
      wide.chunk(row, (2 * first) + (16 * i) + 8) =
          widen<Element, IsE4M3>(stored[i].z, stored[i].w);
    }
  }
}

/// It is the consumers who then hand the stage back to the loader.
template <Config C, class Element>
TW_DEVICE void widen_in_place(bool is_e4m3, Storage<C>& storage) {
  auto narrow = storage.arriving_keys();
  Pipeline keys(storage.k, storage.k_barriers);
  for_each_tile(storage.ring, [&](const Tile& tile, unsigned) {
    TW_NO_UNROLL for (int step = 0; step < tile.kv_blocks; ++step) {
      auto& stage = const_cast<Float8Tail<C>&>(narrow.wait_until_full());
      is_e4m3 ? widen_own_rows<C, Element, true>(stage) : widen_own_rows<C, Element, false>(stage);
      ptx::fence_async_proxy();
      __syncwarp();
      keys.full().arrive(lane_index() == 0);
      keys.advance();
      narrow.advance();
    }
  });
}

/// All four warps share each block, as K in bf16 is far more work than V, which is always fp16.
template <Config C, class Element>
TW_DEVICE void widen_into_stages(bool is_e4m3, Storage<C>& storage) {
  // A lone consumer has no ping-pong to cover a wait, so it gets the next K before this V.
  constexpr int kValueLag = C.consumers == 1 ? 1 : 0;
  auto narrow_keys = storage.arriving_keys();
  auto narrow_values = storage.arriving_values();
  Pipeline keys(storage.k, storage.k_barriers);
  Pipeline values(storage.v, storage.v_barriers);
  for_each_tile(storage.ring, [&](const Tile& tile, unsigned) {
    TW_NO_UNROLL for (int step = 0; step < tile.kv_blocks + kValueLag; ++step) {
      if (step < tile.kv_blocks) widen_kv_block<C, Element>(is_e4m3, narrow_keys, keys);
      if (step >= kValueLag) widen_kv_block<C, Half>(is_e4m3, narrow_values, values);
    }
  });
}

template <Config C, class Element>
TW_DEVICE void run_widener(const Params& params, Storage<C>& storage) {
  const bool is_e4m3 = params.problem.k.dtype == DType::kFloat8E4M3;
  if constexpr (C.widens_in_place()) {
    widen_in_place<C, Element>(is_e4m3, storage);
  } else {
    widen_into_stages<C, Element>(is_e4m3, storage);
  }
}

}  // namespace tilewright::cuda::hopper
