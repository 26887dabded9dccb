// A CTA's shared memory, and its share of the work.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "ops/gemm/hopper/skinny/params.h"

namespace tilewright::cuda::skinny_gemm {

struct Barriers {
  ptx::Mbarrier full[kMaxStages], empty[kMaxStages];
  ptx::Mbarrier sums;      ///< Counts the bytes that the splits send.
  volatile int requested;  ///< The k-blocks of b that its loader has asked for.

  /// For a whole warp.
  TW_DEVICE void init(int lane) {
    constexpr int kLoaders = 2;
    if (lane < kMaxStages) {
      full[lane].init(kLoaders);
      empty[lane].init(kConsumerThreads / 32);
    }
    if (lane == 0) {
      sums.init(1);
      requested = 0;
    }
    ptx::fence_mbarrier_init();
  }
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

TW_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

TW_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

/// One role's place in the ring of stages.
struct Stage {
  int slot = 0;
  std::uint32_t parity = 0;

  /// The panel of a follows it.
  [[nodiscard]] TW_DEVICE std::byte* b_panel(const Plan& plan, int panel) const {
    return shared_memory() + kBarrierBytes + (((kPanels * slot) + panel) * plan.shared.panel_bytes);
  }
  TW_DEVICE void advance(const Plan& plan) {
    if (++slot == plan.shared.stages) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// The grid is (split, tile), and a cluster is one tile's splits.
TW_DEVICE int split_index() { return static_cast<int>(blockIdx.x); }
TW_DEVICE int tile_index() { return static_cast<int>(blockIdx.y); }

struct Tile {
  int batch;
  int first_column;  ///< Of the output.
  Range k_blocks;    ///< This split's, counted through all the segments.

  explicit TW_DEVICE Tile(const Params& params) : batch(tile_index() / params.column_tiles) {
    const int width = params.problem.gated() ? kTileColumns / 2 : kTileColumns;
    const int shift = __ffs(params.splits) - 1;
    first_column = tile_index() % params.column_tiles * width;
    k_blocks = {.begin = (split_index() * params.k_blocks()) >> shift,
                .end = ((split_index() + 1) * params.k_blocks()) >> shift};
  }
};

}  // namespace tilewright::cuda::skinny_gemm
