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
//     choose()                  For b's loader, as a whole warp, before its first load.
//     wait_for_choice()         For the consumer.
//     matrix_of_a()
//     matrix_of_b(segment)      guess_matrix_of_b(segment) may be called before pdl_wait().
//     bias_weight(segment), output_weight()
//
// docs/kernels/step.md explains the design.
#pragma once

#include "ops/gemm/hopper/skinny/epilogue.cuh"
#include "ops/gemm/hopper/skinny/mainloop.cuh"
#include "ops/gemm/hopper/skinny/producers.cuh"

namespace tilewright::cuda::skinny_gemm {

template <class Policy>
struct ParamsFor : Params {
  Policy::Arguments arguments;
};

template <class Element, int Rows, class Policy>
__global__ void __maxnreg__(registers_for(Rows))
    skinny_kernel(const __grid_constant__ ParamsFor<Policy> params) {
  constexpr int kLoaderOfB = kConsumerThreads / 32;
  constexpr int kLoaderOfA = kLoaderOfB + 1;
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const Tile tile(params);
  const Policy policy(params.arguments, tile);

  if (warp == kLoaderOfB) barriers().init(lane_index());
  if (warp == kLoaderOfA) {
    ptx::prefetch_tensor_map(params.b);
    ptx::prefetch_tensor_map(params.a);
    if (params.problem.norm.exists()) ptx::prefetch_tensor_map(params.norm);
    prefetch_norm(params, lane_index());
  }
  __syncwarp();
  params.splits == 1 ? ptx::cta_sync() : ptx::cluster_sync_after_init();

  if (warp < kLoaderOfB) {
    ptx::pdl_wait();
    policy.wait_for_choice();
    const Epilogue<Element, Rows> epilogue(params, tile, policy, warp);
    Sums<Rows> sums;
    Mainloop<Element, Rows>(params, sums).run(tile.k_blocks.size());
    epilogue.run(sums);
  } else if (warp == kLoaderOfB) {
    policy.choose();
    if (ptx::elect()) load_b(params, tile, policy);
  } else if (warp == kLoaderOfA) {
    if (ptx::elect()) load_a(params, tile, policy);
  } else if (ptx::elect()) {
    prefetch_b(params, tile, policy);
  }
}

}  // namespace tilewright::cuda::skinny_gemm
