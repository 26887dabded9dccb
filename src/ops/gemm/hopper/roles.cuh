// What each warp of the persistent GEMM does, around a mainloop. The Hopper and Blackwell kernels
// share all of this, and differ in how the accumulators come about.
#pragma once

#include "ops/gemm/hopper/direct_store.cuh"
#include "ops/gemm/hopper/epilogue.cuh"
#include "ops/gemm/hopper/gate_store.cuh"
#include "ops/gemm/hopper/gatherer.cuh"
#include "ops/gemm/hopper/loader.cuh"
#include "ops/gemm/hopper/rounding_store.cuh"
#include "ops/gemm/hopper/scheduler.cuh"
#include "ops/gemm/hopper/split_k.cuh"
#include "ops/gemm/hopper/tma_store.cuh"
#include "ops/gemm/hopper/word_store.cuh"

namespace tilewright::cuda::hopper_gemm {

/// A consumer's loop over its tiles. The branch hints keep the usual path in one run of code, as
/// each jump would miss the instruction cache.
template <Config C, class Mainloop>
TW_DEVICE void consume(const Params& params, WarpTile<C> warp_tile) {
  Mainloop mainloop(params, warp_tile);
  ptx::pdl_wait();
  const Epilogue<C> epilogue(params, warp_tile);
  const TmaStore<C> tma_store(params, warp_tile);
  const DirectStore<C> direct_store(params, warp_tile);

  for (unsigned n = 0;; ++n) {
    const Tile& tile = barriers().wait_for_tile(n);
    if (uniform(tile.rows) == 0) break;
    if (uniform(tile.k_blocks) == 0) [[unlikely]] {
      direct_store.clear(tile);  // Only such tiles follow, so the mainloop need not know.
    } else {
      epilogue.prefetch(tile);
      Accumulators<C> acc;
      mainloop.run(tile, acc);
      const SplitKReduction<C> split_k(params, tile, warp_tile);
      if (C.splits_k() && uniform(tile.split == Split::kStores)) [[unlikely]] {
        split_k.store_partial(acc);
      } else {
        if (C.splits_k() && uniform(tile.split == Split::kAdds)) [[unlikely]] {
          split_k.reduce(acc);
        }
        if (C.integer() && !params.problem.is_exact()) {
          acc.for_each([](float& sum, int, int) { sum = __int2float_rn(__float_as_int(sum)); });
        }
        if (params.has_tensor_scale) [[unlikely]] {
          epilogue.apply_tensor_scale(tile, acc);
        }
        if (params.has_broadcasts) [[unlikely]] {
          C.float8() && params.has_line_scales ? epilogue.apply_line_scales(tile, acc)
                                               : epilogue.apply_broadcasts(tile, acc);
        }
        if (params.has_elementwise) [[unlikely]] {
          epilogue.apply_elementwise(tile, acc);
        }
        if (params.tma_store) [[likely]] {
          tma_store.run(tile, acc);
        } else if constexpr (C.wide) {
          RoundingStore<C>(params, warp_tile).run(tile, acc);
        } else if (!C.integer() && params.gate_store) {
          GateStore<C>(params, warp_tile).run(tile, acc);
        } else if (C.stores_words() && params.word_store) {
          store_words(params, warp_tile, tile, acc);
        } else {
          direct_store.run(tile, acc);
        }
      }
    }
    __syncwarp();
    barriers().release_tile(params, n, lane_index() == 0);
  }
  ptx::tma_wait_for_sources();
}

/// Warps 0 and 1 load a and b, and warp 2 is the tile scheduler. Warp 3 only helps to gather.
template <Config C>
TW_DEVICE void produce(const Params& params, int warp) {
  if constexpr (C.gatherers() > 0) {
    if (warp % 3 == 0 && params.gathers()) return Gatherer<C>(params, warp / 3).run();
  }
  if (warp < 2) return Loader<C>(params, static_cast<Side>(warp)).run();
  wait_for_barriers(params);
  if (warp == 2) params.problem.grouped ? schedule_groups<C>(params) : schedule_dense(params);
}

}  // namespace tilewright::cuda::hopper_gemm
