// The Hopper kernel for skinny GEMMs: up to 64 rows of a, against weights that are read once. Such
// a GEMM is one link in a decode step's chain of dependent launches (PDL), and what counts is that
// memory never stands idle between the links. So a CTA takes under half of an SM, the next kernel
// starts beside it, and that one prefetches its own weights while this one ends:
//
//     this kernel   | ... mainloop ... | epilogue |
//     the next one        | prefetch, at memory's rate | mainloop: from L2 at first, and then ...
//
// A Policy says which matrices a tile multiplies, and so lets an expert layer share the kernel:
//
//     Arguments                            Its part of the launch's parameters.
//     prepare()                            The consumer's threads call this after pdl_wait(), and
//     wait_until_prepared()                b's loader this, as a whole warp.
//     matrix_of_a(batch)
//     matrix_of_b(batch, segment)          guess_matrix_of_b() may be called before pdl_wait().
//     bias_weight(batch, segment), output_weight(batch)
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

template <class Element, int Rows, Shape S, class Policy>
TW_DEVICE void consume(const Params& params, const Policy& policy) {
  Mainloop<Element, Rows, S> mainloop(params);
  ptx::pdl_wait();
  policy.prepare();
  TW_NO_UNROLL for (int number = worker_index(); number < params.tiles; number += params.workers) {
    Epilogue<Element, Rows, S, Policy> epilogue(params, policy, Tile(params, number));
    Sums<Rows, S.subtiles> sums;
    mainloop.run(sums, /*is_last_tile=*/number + params.workers >= params.tiles);
    epilogue.run(sums);
  }
}

template <class Element, int Rows, int Subtiles, class Policy>
__global__ void __launch_bounds__(kThreads, 2)
    skinny_kernel(const __grid_constant__ ParamsFor<Policy> params) {
  constexpr Shape S{.subtiles = Subtiles};
  const Policy policy(params.arguments);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32)) - (kConsumerThreads / 32);

  if (warp == 0) barriers().init(lane_index());
  if (warp == 1) {
    ptx::prefetch_tensor_map(params.b);
    ptx::prefetch_tensor_map(params.a);
    if (params.problem.norm.exists()) ptx::prefetch_tensor_map(params.norm);
    prefetch_norm(params, lane_index());
  }
  __syncwarp();
  params.shape.splits == 1 ? ptx::cta_sync() : ptx::cluster_sync_after_init();

  if (warp < 0) {
    consume<Element, Rows, S>(params, policy);
  } else if (warp == 0) {
    if (!params.k_early) ptx::pdl_wait();
    policy.wait_until_prepared();
    if (ptx::elect()) load_b<S>(params, policy);
  } else if (warp == 1) {
    ptx::pdl_wait();
    if (ptx::elect()) load_a<S>(params, policy);
  } else if (ptx::elect()) {
    prefetch_b<S>(params, policy);
  }
}

}  // namespace tilewright::cuda::skinny_gemm
