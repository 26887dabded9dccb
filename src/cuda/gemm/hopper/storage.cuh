// A block's shared memory, and the two rings through which its warps work together.
#pragma once

#include <cstring>

#include "cuda/gemm/hopper/params.h"
#include "cuda/tile/pipeline.cuh"

namespace tilewright::cuda::hopper_gemm {

/// This block's place in its cluster, and the cluster's among all. A cluster is one block or two.
TW_DEVICE int block_rank(const Params& params) {
  return static_cast<int>(blockIdx.x) & (params.shape.cluster - 1);
}
TW_DEVICE int worker_index(const Params& params) {
  return static_cast<int>(blockIdx.x) >> (params.shape.cluster - 1);
}

/// Of b, in this block's share of a tile.
TW_DEVICE int first_column(const Params& params, const Tile& tile) {
  return tile.column + (block_rank(params) * params.shape.columns);
}

struct Barriers {
  static constexpr unsigned kTiles = 4;

  Tile tiles[kTiles];
  StageBarriers<kTiles> of_tiles;  ///< Only the first block's `free` barriers are in use.
  StageBarriers<kMaxStages> of_stages;
  ptx::Mbarrier wanted;  ///< b's loader is near the end of the latest tile.

  TW_DEVICE void init(const Shape& shape) {
    constexpr int kLoaders = 2;
    of_tiles.init(/*writers=*/1, /*readers=*/((4 * shape.consumers()) + kLoaders) * shape.cluster);
    of_stages.init(/*writers=*/kLoaders, /*readers=*/shape.consumers() * shape.cluster);
    wanted.init(1);
    ptx::fence_mbarrier_init();
  }

  TW_DEVICE void wait_for_slot(unsigned n) { of_tiles.free[n % kTiles].wait(~(n / kTiles) % 2); }

  /// For one thread of the cluster's first block.
  TW_DEVICE void publish(unsigned n, const Tile& tile, int cluster) {
    const unsigned slot = n % kTiles;
    wait_for_slot(n);
    tiles[slot] = tile;
    of_tiles.full[slot].arrive();
    if (cluster > 1) {
      int4 words[sizeof(Tile) / sizeof(int4)];
      memcpy(words, &tile, sizeof(Tile));
      of_tiles.full[slot].send_to_block(1, &tiles[slot], words);
    }
  }

  /// After the n-th tile, which ends the work. A block must outlive every arrival on its barriers.
  TW_DEVICE void wait_for_readers(unsigned n) {
    for (unsigned later = n + 1; later < n + kTiles; ++later) wait_for_slot(later);
  }

  /// The cluster's n-th tile.
  TW_DEVICE const Tile& wait_for_tile(unsigned n) {
    of_tiles.full[n % kTiles].wait(n / kTiles % 2);
    return tiles[n % kTiles];
  }

  /// For each reading warp, once all its lanes are done with the tile.
  TW_DEVICE void release_tile(unsigned n, bool speaks) {
    of_tiles.free[n % kTiles].arrive_in_block(0, speaks);
  }
};
static_assert(sizeof(Barriers) <= SharedLayout::kBarrierBytes);

TW_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

TW_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

/// One role's place in the ring of stages, whose number depends on the tile's height.
class Stages {
 public:
  explicit TW_DEVICE Stages(const Params& params) : params_(params) {}

  [[nodiscard]] TW_DEVICE std::uint32_t a() const {
    return ptx::shared_address(shared_memory()) + params_.shared.stage(slot_);
  }
  [[nodiscard]] TW_DEVICE std::uint32_t b() const { return a() + params_.shared.a_bytes; }
  [[nodiscard]] TW_DEVICE int slot() const { return slot_; }

  TW_DEVICE ptx::Mbarrier& full() { return all().full[slot_]; }
  TW_DEVICE void wait_until_free() { all().free[slot_].wait(parity_ ^ 1); }
  TW_DEVICE void wait_until_full() { full().wait(parity_); }

  /// Counts one reader for a warpgroup, in every block that loads into the slot.
  TW_DEVICE void release(int slot, int warp, bool condition = true) {
    const int cluster = params_.shape.cluster;
    all().free[slot].arrive_in_block(warp & (cluster - 1),
                                     condition && lane_index() == 0 && warp < cluster);
  }

  TW_DEVICE void advance() {
    if (++slot_ == params_.shared.stages) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  /// For a loader, at its end. A block must outlive every arrival on its barriers.
  TW_DEVICE void wait_for_readers() {
    TW_NO_UNROLL for (int i = 0; i < params_.shared.stages; ++i) {
      wait_until_free();
      advance();
    }
  }

 private:
  static TW_DEVICE StageBarriers<kMaxStages>& all() { return barriers().of_stages; }

  const Params& params_;
  int slot_ = 0;
  std::uint32_t parity_ = 0;
};

}  // namespace tilewright::cuda::hopper_gemm
