// A CTA's shared memory, and its share of the work.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "ops/gemm/hopper/skinny/params.h"

namespace tilewright::cuda::skinny_gemm {

struct Barriers {
  ptx::Mbarrier full[kMaxStages], empty[kMaxStages];
  ptx::Mbarrier sums;  ///< Counts the bytes that the splits send.

  /// For a whole warp.
  TW_DEVICE void init(int lane) {
    constexpr int kLoaders = 2;
    if (lane < kMaxStages) {
      full[lane].init(kLoaders);
      empty[lane].init(kConsumerThreads / 32);
    }
    if (lane == 0) sums.init(1);
    ptx::fence_mbarrier_init();
  }
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

TW_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

TW_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

TW_DEVICE void sync_consumer() { ptx::named_sync(1, kConsumerThreads); }

/// One role's place in the ring of stages.
struct Stage {
  int slot = 0;
  std::uint32_t parity = 0;

  [[nodiscard]] TW_DEVICE std::byte* start(const Plan& plan) const {
    return shared_memory() + kBarrierBytes + (slot * plan.shared.stage_bytes);
  }
  TW_DEVICE void advance(const Plan& plan) {
    if (++slot == plan.shared.stages) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// The grid is (split, worker), and a cluster is one worker's splits.
TW_DEVICE int split_index() { return static_cast<int>(blockIdx.x); }
TW_DEVICE int worker_index() { return static_cast<int>(blockIdx.y); }

/// This CTA's k-blocks of each tile, counted through all the segments.
TW_DEVICE Range own_k_blocks(const Plan& plan) {
  const int first = split_index() * plan.split_k_blocks;
  return {.begin = first,
          .end = min(first + plan.split_k_blocks, plan.segments * plan.segment_k_blocks.value())};
}

struct Tile {
  int batch, column_tile;

  TW_DEVICE Tile(const Plan& plan, int number)
      : batch(number / plan.column_tiles), column_tile(number % plan.column_tiles) {}
};

}  // namespace tilewright::cuda::skinny_gemm
