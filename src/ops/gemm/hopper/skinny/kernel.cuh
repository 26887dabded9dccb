// The Hopper kernel for skinny GEMMs: up to 64 rows of a, against weights that are read once. Such
// a GEMM is one link in a decode step's chain of dependent launches (PDL), and what counts is that
// memory never stands idle between the links. So CTAs are small and take one tile each, the next
// kernel starts beside the last of them, and it prefetches its own weights while they end:
//
//     this kernel   | ... mainloop ... | epilogue |
//     the next one          | prefetch into L2    | mainloop ...
//
// A Policy says which matrices a tile multiplies, and so lets an expert layer share the kernel:
//
//     Policy(arguments, tile)   `Arguments` is its part of the launch's parameters.
//     kTakesGroups              Whether the problem may be a grouped GEMM, of narrow weights.
//     kMakesChoices             Whether it has the next two, and may ask for a's rounding.
//     admit(params, tile)       For every warp. It may drop segments, or with false the whole tile.
//     input_weight(segment)     What a RoundingLoader multiplies a by.
//     choose(threads)           For b's loader, as a whole warp, before its first load.
//     wait_for_choice(threads)  For the consumers. Both count the threads of the two roles.
//     matrix_of_a()
//     matrix_of_b(segment)      guess_matrix_of_b(segment) may be called before pdl_wait().
//     bias_weight(segment), output_weight()
//
// docs/kernels/step.md explains the design.
#pragma once

#include "ops/gemm/hopper/skinny/epilogue.cuh"
#include "ops/gemm/hopper/skinny/groups.cuh"
#include "ops/gemm/hopper/skinny/mainloop.cuh"
#include "ops/gemm/hopper/skinny/narrow_mainloop.cuh"
#include "ops/gemm/hopper/skinny/norm_loader.cuh"
#include "ops/gemm/hopper/skinny/producers.cuh"
#include "ops/gemm/hopper/skinny/rounding_loader.cuh"

namespace tilewright::cuda::skinny_gemm {

template <class Policy>
struct ParamsFor : Params {
  Policy::Arguments arguments;
};

template <class Element, Config C, class Policy>
TW_DEVICE void consume(const Params& params, const Tile& tile, const Policy& policy, int warp) {
  Sums<C.rows> sums;
  const auto mainloop = [&] {
    if (Policy::kMakesChoices && tile.k_blocks.size() == 0) [[unlikely]] {
      sums = {};
    } else if constexpr (C.narrow) {
      NarrowMainloop<Element, C.rows, Policy>(params, tile, policy, warp).run(sums.products);
    } else {
      Mainloop<Element, C>(params, sums).run(tile.k_blocks.size());
    }
  };
  // The epilogue is prepared first, unless widening needs the registers.
  constexpr bool kPrepares = !C.narrow || C.rows == 8;
  if constexpr (!kPrepares) mainloop();
  const Epilogue<Element, C> epilogue(params, tile, policy, warp);
  if constexpr (kPrepares) mainloop();
  epilogue.run(sums);
}

template <class Element, int Rows, bool Narrow, class Policy>
__global__ void __maxnreg__(registers_for(Rows, Narrow))
    skinny_kernel(const __grid_constant__ ParamsFor<Policy> params) {
  constexpr Config C{.rows = Rows, .narrow = Narrow};
  const int loader_of_b = C.consumer_warps(params);
  const int loader_of_a = loader_of_b + 1;
  const int choosers = 32 * (loader_of_b + 1);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  Tile tile(params);

  if (warp == loader_of_b) barriers().init(lane_index(), C.consumer_warps(params));
  if (warp == loader_of_a) {
    ptx::prefetch_tensor_map(params.b);
    ptx::prefetch_tensor_map(params.a);
    if (!Narrow && params.problem.norm.exists()) ptx::prefetch_tensor_map(params.norm);
    if (Narrow && params.problem.packed()) ptx::prefetch_tensor_map(params.tables.scales);
    prefetch_norm(params, lane_index());
  }
  __syncwarp();
  if (Narrow && Policy::kTakesGroups && params.problem.grouped) [[unlikely]] {
    if (!find_in_groups(params, tile)) return;
  }
  const Policy policy(params.arguments, tile);
  if constexpr (Policy::kMakesChoices) {
    if (!policy.admit(params, tile)) return;
  }
  params.splits == 1 ? ptx::cta_sync() : ptx::cluster_sync_after_init();

  if (warp < loader_of_b) {
    ptx::pdl_wait();
    policy.wait_for_choice(choosers);
    consume<Element, C>(params, tile, policy, warp);
  } else if (warp == loader_of_b) {
    policy.choose(choosers);
    if (ptx::elect()) load_b<C>(params, tile, policy);
  } else if (warp == loader_of_a) {
    if (Narrow && ptx::elect()) prefetch_b<C>(params, tile, policy);
    __syncwarp();
    if constexpr (Narrow && Policy::kMakesChoices) {
      if (params.rounding_block > 0)
        return RoundingLoader<Element, Policy>(params, tile, policy).run();
    }
    if (Narrow && Rows == 8 && !kIsHalf<Element> && params.problem.norm.exists()) {
      NormLoader(params, tile, policy.matrix_of_a()).run();
    } else if (ptx::elect()) {
      load_a<C>(params, tile, policy);
    }
  } else if (!Narrow && ptx::elect()) {
    prefetch_b<C>(params, tile, policy);
  }
}

}  // namespace tilewright::cuda::skinny_gemm
