// The thread that draws the CTA's tiles, and brings their weights by TMA. Weights depend on nothing
// that the kernel computes, so it waits only for empty stages.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "ops/moe/hopper/fused/experts.cuh"
#include "ops/moe/hopper/fused/progress.cuh"

namespace tilewright::cuda::fused_moe {

template <class C>
class WeightLoader {
 public:
  explicit TW_DEVICE WeightLoader(const Params& params)
      : params_(params), experts_(params), stages_(params) {}

  /// A whole warp calls this, and one elected lane goes on to load.
  TW_DEVICE void run() {
    ptx::named_sync(kCounted, kConsumerThreads + 32);
    experts_.add_up();
    // Some worker will draw this tile. Until the counts are open, memory would stand idle.
    const Tile likely = experts_.find(static_cast<int>(blockIdx.x));
    if (likely.rows > 0 && ptx::elect()) prefetch(likely, {.end = kInFlight});
    open_flag(params_).wait(/*pause_ns=*/50);
    ptx::named_arrive(kOpened, kConsumerThreads + 32);
    if (!ptx::elect()) return;

    Tile tile;
    for (int n = 0, number = draw();; ++n) {
      tile = experts_.find(number);
      barriers().publish(n, tile);
      if (tile.rows == 0) break;
      number = load(tile, n == 0);
    }
    // Each worker draws one number too many, so the last of those comes after all have joined.
    if (tile.column == params_.workers - 1) open_flag(params_).lower();
    // The next kernel's CTAs would crowd onto the SMs that do not sum, and stay there.
    if (4 * params_.sum.workers <= params_.workers) ptx::pdl_launch_dependents();
  }

 private:
  /// In k-blocks. Two keep memory busy, if every worker has a tile. More only lengthen its queues,
  /// which makes it slower.
  static constexpr int kInFlight = 2;
  /// Memory delivers so many while the choices are sorted. Those that no stage holds wait in L2.
  static constexpr int kOpening = 7;

  [[nodiscard]] TW_DEVICE int draw() const { return atomicAdd(&params_.progress->tiles_taken, 1); }

  [[nodiscard]] TW_DEVICE ptx::Corner corner_of(const Tile& tile, int k_block, int slab) const {
    const bool gated = tile.product == kUp;
    return {.column = k_block * kStageRowBytes / C::kInputBytes,
            .second = tile.column + (gated ? 0 : slab * kSlabColumns),
            .third = gated ? slab : 0,
            .fourth = tile.expert};
  }

  TW_DEVICE void prefetch(const Tile& tile, Range k_blocks) const {
    const int end = min(k_blocks.end, params_.tilings[tile.product].k_blocks);
    TW_NO_UNROLL for (int box = kSlabs * k_blocks.begin; box < kSlabs * end; ++box) {
      ptx::tma_prefetch(params_.weights[tile.product], corner_of(tile, box / kSlabs, box % kSlabs));
    }
  }

  /// Returns the next tile's number. It is drawn as late as can be, so that workers end together.
  TW_DEVICE int load(const Tile& tile, bool is_first) {
    const int k_blocks = params_.tilings[tile.product].k_blocks;
    const auto policy = tile.rows == experts_.rows(tile.expert) ? ptx::CachePolicy::kEvictFirst
                                                                : ptx::CachePolicy::kNormal;
    const int in_flight = experts_.all_tiles(kUp) < params_.workers ? 2 * kInFlight : kInFlight;
    int next = 0;
    TW_NO_UNROLL for (int k_block = 0; k_block < k_blocks; ++k_block) {
      if (k_block == max(k_blocks - kInFlight, 0)) next = draw();
      stages_.wait_for_earlier_weights(in_flight);
      if (is_first && k_block == params_.shared.stages) prefetch(tile, {k_block, kOpening});
      stages_.wait_until_empty();
      stages_.weights_full().arrive_expecting(kSlabs * kSlabBytes);
      TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::tma_load(stages_.slab(slab), params_.weights[tile.product],
                      corner_of(tile, k_block, slab), stages_.weights_full(), policy);
      }
      stages_.advance();
    }
    return next;
  }

  const Params& params_;
  Experts experts_;
  Stages stages_;
};

}  // namespace tilewright::cuda::fused_moe
