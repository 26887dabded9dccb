// A CTA's shared memory: its barriers, and the ring in which the tile scheduler publishes tiles.
#pragma once

#include <cstring>

#include "cuda/tile/pipeline.cuh"
#include "ops/gemm/hopper/params.h"

namespace tilewright::cuda::hopper_gemm {

/// This CTA's place in its cluster, and the cluster's among all. A cluster is one CTA or two.
TW_DEVICE int cta_rank(const Params& params) {
  return static_cast<int>(blockIdx.x) & (params.shape.cluster - 1);
}
TW_DEVICE int worker_index(const Params& params) {
  return static_cast<int>(blockIdx.x) >> (params.shape.cluster - 1);
}

/// The first column of b in this CTA's share of a tile.
TW_DEVICE int first_column(const Params& params, const Tile& tile) {
  return tile.column + (cta_rank(params) * params.shape.columns);
}

struct Barriers {
  static constexpr unsigned kTiles = 4;

  Tile tiles[kTiles];
  StageBarriers<kTiles> of_tiles;  ///< Readers release a tile in the CTA that published it.
  StageBarriers<kMaxStages> of_stages;
  /// Asks the scheduler for a tile: b's loader is near its last one's end.
  ptx::Mbarrier tile_wanted;

  /// For one thread of each of four warps, which take every fourth slot.
  template <Config C>
  TW_DEVICE void init(const Params& params, int warp) {
    constexpr int kLoaders = 2;
    constexpr int kIssuers = C.tcgen05 ? 1 : 0;
    const int consumers = params.shape.consumers();
    const int cluster = params.shape.cluster;
    const bool gathers = C.gatherers() > 0 && params.gathers();
    TW_UNROLL for (int first = 0; first < kMaxStages; first += 4) {
      of_stages.full[first + warp].init(gathers ? 1 + (32 * C.gatherers()) : kLoaders);
      of_stages.empty[first + warp].init((C.tcgen05 ? kIssuers : consumers) * cluster);
    }
    static_assert(kTiles == 4);
    of_tiles.full[warp].init(1);
    of_tiles.empty[warp].init(
        ((4 * consumers) + (gathers ? 1 + C.gatherers() : kLoaders) + kIssuers) *
        (params.problem.grouped ? cluster : 1));
    if (warp == 0) tile_wanted.init(1);
    ptx::fence_mbarrier_init();
  }

  TW_DEVICE void wait_for_slot(unsigned n) { of_tiles.empty[n % kTiles].wait(~(n / kTiles) % 2); }

  /// For one thread. With a `cluster` of two, it tells the second CTA as well.
  TW_DEVICE void publish(unsigned n, const Tile& tile, int cluster) {
    const unsigned slot = n % kTiles;
    wait_for_slot(n);
    tiles[slot] = tile;
    of_tiles.full[slot].arrive();
    if (cluster > 1) {
      int4 words[sizeof(Tile) / sizeof(int4)];
      memcpy(words, &tile, sizeof(Tile));
      of_tiles.full[slot].send_to_cta(1, &tiles[slot], words);
    }
  }

  /// For the scheduler, after its last tile `n`. A CTA must outlive every arrival on its barriers.
  TW_DEVICE void wait_for_readers(unsigned n) {
    for (unsigned later = n + 1; later < n + kTiles; ++later) wait_for_slot(later);
  }

  /// Waits until the cluster's n-th tile is published.
  TW_DEVICE const Tile& wait_for_tile(unsigned n) {
    of_tiles.full[n % kTiles].wait(n / kTiles % 2);
    return tiles[n % kTiles];
  }

  /// For each reading warp, once all its lanes are done with the tile.
  TW_DEVICE void release_tile(const Params& params, unsigned n, bool arrives) {
    const int publisher = params.problem.grouped ? 0 : cta_rank(params);
    of_tiles.empty[n % kTiles].arrive_in_cta(publisher, arrives);
  }
};
static_assert(sizeof(Barriers) <= SharedLayout::kBarrierBytes);

TW_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

TW_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

/// Waits until the barriers are initialised. Each warp calls it once, as late as it can.
TW_DEVICE void wait_for_barriers(const Params& params) {
  __syncwarp();
  params.shape.cluster == 1 ? ptx::cta_sync() : ptx::cluster_sync_after_init();
}

}  // namespace tilewright::cuda::hopper_gemm
