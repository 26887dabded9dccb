// A second producer warpgroup, which converts fp8 KV blocks to fp16 in shared memory. That is
// exact, so 16-bit queries keep their accuracy over such a cache.
#pragma once

#include "cuda/tile/float8.cuh"
#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/storage.cuh"

namespace tilewright::cuda::hopper {

/// A run of 16-byte chunks in one row of a panel of fp8 values. Under the swizzle their addresses,
/// and those of the twice as many that they become, differ by an XOR with a constant.
template <int Chunks>
struct Float8Run {
  uint4 stored[Chunks];

  template <class Narrow>
  TW_DEVICE Float8Run(const Narrow& from, int row, int column) {
    const int offset = from.offset(row, column);
    TW_UNROLL for (int i = 0; i < Chunks; ++i) {
      stored[i] = *reinterpret_cast<const uint4*>(from.bytes + (offset ^ (16 * i)));
    }
  }

  template <bool IsE4M3, class Wide>
  TW_DEVICE void widen_into(Wide& to, int row, int column) const {
    const int offset = to.offset(row, 2 * column);
    TW_UNROLL for (int i = 0; i < 2 * Chunks; ++i) {
      const auto [x, y, z, w] = stored[i / 2];
      *reinterpret_cast<uint4*>(to.bytes + (offset ^ (16 * i))) =
          i % 2 == 0 ? widen<Half, IsE4M3>(x, y) : widen<Half, IsE4M3>(z, w);
    }
  }
};

/// A warp's threads take the same columns of different rows, which under the swizzle avoids bank
/// conflicts.
template <int Keys, bool IsE4M3, class Narrow, class Wide>
TW_DEVICE void widen_own_part(const Narrow& from, Wide& to) {
  constexpr int kColumns = Narrow::kColumns * Keys / kWarpgroupThreads;
  constexpr int kChunks = kColumns % 32 == 0 ? 4 : 2;  // Loads in flight.
  const unsigned thread = (threadIdx.x & 96) + ptx::fresh_lane_index();
  const auto row = static_cast<int>(thread % Keys);
  const int begin = static_cast<int>(thread % kWarpgroupThreads / Keys) * kColumns;
  TW_NO_UNROLL for (int column = begin; column < begin + kColumns; column += 8 * kChunks) {
    Float8Run<kChunks>(from, row, column).template widen_into<IsE4M3>(to, row, column);
  }
}

/// A panel of fp8 becomes two, which overwrite no later one. A row stays within one warp, and two
/// lanes share it.
template <Config C, bool IsE4M3>
TW_DEVICE void widen_own_rows(Float8Tail<C>& stage) {
  static_assert(C.keys == kWarpgroupThreads / 2 && C.dim % kPanelColumns == 0);
  auto& wide = reinterpret_cast<SharedTile<C.keys, C.dim>&>(stage);
  const int lane = ptx::fresh_lane_index();
  const int row = static_cast<int>(threadIdx.x / 32 % 4 * 16) + (lane & 15);
  TW_NO_UNROLL for (int panel = 0; panel < stage.kPanels; ++panel) {
    const int column = (panel * kPanelColumns) + ((lane >> 4) * kPanelColumns / 2);
    const Float8Run<4> run(stage.block, row, column);
    __syncwarp();
    if (2 * column < C.dim) run.widen_into<IsE4M3>(wide, row, column);
  }
}

/// It is the consumers who then hand the stage back to the loader.
template <Config C>
TW_DEVICE void widen_in_place(bool is_e4m3, Storage<C>& storage) {
  auto narrow = storage.arriving_keys();
  Pipeline keys(storage.k, storage.k_barriers);
  for_each_tile(storage.ring, [&](const Tile& tile, unsigned) {
    TW_NO_UNROLL for (int step = 0; step < tile.kv_blocks; ++step) {
      auto& stage = const_cast<Float8Tail<C>&>(narrow.wait_until_full());
      is_e4m3 ? widen_own_rows<C, true>(stage) : widen_own_rows<C, false>(stage);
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
  // A lone consumer has no ping-pong to cover a wait, so it gets the next K before this V.
  constexpr int kValueLag = C.consumers == 1 || C.variant >= 2 ? 1 : 0;
  auto narrow_keys = storage.arriving_keys();
  auto narrow_values = storage.arriving_values();
  Pipeline keys(storage.k, storage.k_barriers);
  Pipeline values(storage.v, storage.v_barriers);
  const auto widen_block = [&](const auto& narrow, auto& wide) {
    is_e4m3 ? widen_own_part<C.keys, true>(narrow, wide)
            : widen_own_part<C.keys, false>(narrow, wide);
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
