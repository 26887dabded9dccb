// The portable GEMM: a CTA computes one tile with mma.sync, in a multistage cp.async pipeline.
#pragma once

#include <cstddef>

#include "cuda/pdl.cuh"
#include "ops/gemm/portable/epilogue.cuh"
#include "ops/gemm/portable/split_k.cuh"
#include "ops/gemm/portable/stage.cuh"
#include "ops/gemm/portable/warp_mma.cuh"

namespace tilewright::cuda::portable_gemm {

template <Config C>
union Shared {
  Stage<C> stages[C.stages];
  Results<Accum<C>, C.rows> results;
};

/// Leaves the sums over the CTA's k-blocks in `shared.results`.
template <Config C, bool KMajorB>
TW_DEVICE void mainloop(const Plan& plan, const Tile& tile, Shared<C>& shared) {
  constexpr int kAhead = C.stages - 1;
  const auto [first, end] = plan.split_k.share(ceil_div(plan.problem.k, C.block_k()), own_split());
  const Loader<C, KMajorB> loader(plan, tile);
  WarpTile<C, KMajorB> warp_tile(plan.problem);
  if constexpr (C.parts > 1) {  // Memory would stand idle while the previous kernel ends (PDL).
    TW_NO_UNROLL for (int early = 0; early < kAhead; ++early) loader.prefetch(early);
    ptx::pdl_wait();
  }

  TW_NO_UNROLL for (int ahead = first; ahead < first + kAhead; ++ahead) {
    if (ahead < end) loader.fetch(shared.stages[ahead % C.stages], ahead);
    ptx::close_copy_group();
  }
  TW_NO_UNROLL for (int k_block = first; k_block < end; ++k_block) {
    ptx::wait_for_copy_groups<kAhead - 1>();
    __syncthreads();  // This k-block's stage is full, and the last one's is empty.
    const int ahead = k_block + kAhead;
    // Any sooner, and the next kernel's CTAs would crowd onto whichever SMs have room.
    if (C.parts > 1 && ahead + 1 >= end) ptx::pdl_launch_dependents();
    if (ahead < end) loader.fetch(shared.stages[ahead % C.stages], ahead);
    ptx::close_copy_group();
    warp_tile.add(shared.stages[k_block % C.stages], k_block, end);
  }

  __syncthreads();
  warp_tile.for_each_result([&](int row, int line, Accum<C> value) {
    const int tile_column = C.parts > 1 ? line % C.columns() : line;
    shared.results.acc[row][line - tile_column + plan.place_of(tile_column)] = value;
  });
  if constexpr (C.parts > 1) add_parts(shared.results, C.columns());
}

/// nvcc cannot launch a kernel whose template argument is a struct.
template <DType kType, Shape kShape, Features kFeatures>
__global__ void __launch_bounds__(kThreads, 2) gemm_kernel(const __grid_constant__ Plan plan) {
  constexpr Config C = config_for(kType, kShape, kFeatures);
  static_assert(sizeof(Shared<C>) <= 99 * 1024, "sm_86, sm_89 and sm_120 give a CTA no more");
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = reinterpret_cast<Shared<C>&>(memory);
  if (C.parts == 1 || plan.problem.grouped) pdl_prologue();
  compute_tile(plan, shared.results, [&](const Tile& tile) {
    if constexpr (kShape == Shape::kSkinny) {
      mainloop<C, true>(plan, tile, shared);
    } else {
      C.packed || plan.b_k_major ? mainloop<C, true>(plan, tile, shared)
                                 : mainloop<C, false>(plan, tile, shared);
    }
    return kShape == Shape::kSkinny || plan.split_k.splits == 1 ||
           join_splits(plan.split_k, tile.rows, shared.results);
  });
}

}  // namespace tilewright::cuda::portable_gemm
