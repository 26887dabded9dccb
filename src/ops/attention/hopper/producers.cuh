// The producer warpgroup, which the Hopper and Blackwell kernels share. Its four warps are the tile
// scheduler, and the loaders of Q, K and V.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "ops/attention/hopper/storage.cuh"
#include "ops/attention/hopper/tile_scheduler.cuh"

namespace tilewright::cuda::hopper {

template <Config C, class Loader>
TW_DEVICE void load_queries(const Params& params, Storage<C>& storage) {
  for_each_tile(storage.ring, [&](const Tile& tile, unsigned n) {
    TW_NO_UNROLL for (int consumer = 0; consumer < C.warpgroup_tiles(); ++consumer) {
      const int index = schedule::warpgroup_tile_index(consumer, cta_rank<C>(), C.cluster);
      if constexpr (C.wide()) {  // Its Q is large, and is in use until the last tile's last Q K.
        if (n > 0)
          Loader::prefetch_queries(params, tile, tile.first_row + (index * C.warpgroup_rows()));
      }
      storage.q_barriers.empty[consumer].wait(~n % 2);
      Loader::load_queries(params, tile, tile.first_row + (index * C.warpgroup_rows()),
                           storage.q[consumer], storage.q_barriers.full[consumer]);
    }
  });
}

template <Config C, class Loader>
TW_DEVICE void load_keys(const Params& params, Storage<C>& storage) {
  auto keys = storage.arriving_keys();
  for_each_tile(storage.ring, [&](Tile& tile, unsigned) {
    const int near_end = tile.first_key + ((min(tile.kv_blocks, kLookahead) - 1) * C.keys);
    Loader::template load_kv_blocks<Side::kKeys>(params, tile, keys, [&](int key) {
      storage.ring.wanted.arrive(key == near_end && lane_index() == 0);
    });
  });
}

template <Config C, class Loader>
TW_DEVICE void load_values(const Params& params, Storage<C>& storage) {
  auto values = storage.arriving_values();
  for_each_tile(storage.ring, [&](Tile& tile, unsigned) {
    Loader::template load_kv_blocks<Side::kValues>(params, tile, values, [](int) {});
  });
}

template <Config C, class Loader>
TW_DEVICE void produce(const Params& params, Storage<C>& storage, int warp) {
  if (warp == 0) return TileScheduler<C>(params, storage).run();
  if (lane_index() >= C.loading_lanes()) return;
  ptx::pdl_wait();

  if (warp == 1) {
    load_queries<C, Loader>(params, storage);
  } else if (warp == 2) {
    if constexpr (!C.gathers()) load_keys<C, Loader>(params, storage);
  } else if constexpr (!C.values_in_keys) {
    load_values<C, Loader>(params, storage);
  }
}

}  // namespace tilewright::cuda::hopper
