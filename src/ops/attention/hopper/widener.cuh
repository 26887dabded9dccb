// A second producer warpgroup, which converts fp8 KV blocks to fp16 in shared memory. That is
// exact, so 16-bit queries keep their accuracy over such a cache.
#pragma once

#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/storage.cuh"

namespace tilewright::cuda::hopper {

/// MLA's stages leave no room for others. It is the consumers who hand one back to the loader.
template <Config C>
TW_DEVICE void widen_in_place(bool is_e4m3, Storage<C>& storage) {
  auto narrow = storage.arriving_keys();
  Pipeline keys(storage.k, storage.k_barriers);
  for_each_tile(storage.ring, [&](const Tile& tile, unsigned) {
    TW_NO_UNROLL for (int step = 0; step < tile.kv_blocks; ++step) {
      auto& stage = const_cast<Float8Tail<C.keys, C.dim>&>(narrow.wait_until_full());
      is_e4m3 ? widen_own_rows<true>(stage) : widen_own_rows<false>(stage);
      ptx::fence_async_proxy();
      __syncwarp();
      keys.full().arrive(lane_index() == 0);
      keys.advance();
      narrow.advance();
    }
  });
}

template <Config C>
TW_DEVICE void widen_into_stages(bool is_e4m3, Storage<C>& storage) {
  // A consumer's step takes one KV block's K and the V of the one before, so they come in that
  // order. The wide loop takes both of the same block.
  constexpr int kValueLag = C.wide() ? 0 : 1;
  auto narrow_keys = storage.arriving_keys();
  auto narrow_values = storage.arriving_values();
  Pipeline keys(storage.k, storage.k_barriers);
  Pipeline values(storage.v, storage.v_barriers);
  const auto widen_block = [&](const auto& narrow, auto& wide) {
    is_e4m3 ? widen_tile<true>(narrow, wide) : widen_tile<false>(narrow, wide);
  };
  for_each_tile(storage.ring, [&](const Tile& tile, unsigned) {
    TW_NO_UNROLL for (int step = 0; step < tile.kv_blocks + kValueLag; ++step) {
      if (step < tile.kv_blocks) convert_stage(narrow_keys, keys, widen_block);
      if (step >= kValueLag) convert_stage(narrow_values, values, widen_block);
    }
  });
}

template <Config C>
TW_DEVICE void run_widener(const Params& params, Storage<C>& storage) {
  const bool is_e4m3 = params.problem.k.dtype == DType::kFloat8E4M3;
  if constexpr (C.widens_in_place()) {
    widen_in_place<C>(is_e4m3, storage);
  } else {
    widen_into_stages<C>(is_e4m3, storage);
  }
}

}  // namespace tilewright::cuda::hopper
