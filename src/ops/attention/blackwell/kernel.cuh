// The Blackwell attention kernel. Verified, never run: see docs/kernels/blackwell.md. It is
// persistent and warp-specialised, with the Hopper kernel's producers:
//
//     tile scheduler --> Q, K and V loaders --> issuer <--tensor memory--> two consumers --> output
#pragma once

#include "ops/attention/blackwell/consumer.cuh"
#include "ops/attention/blackwell/issuer.cuh"
#include "ops/attention/hopper/producers.cuh"
#include "ops/attention/hopper/tma_loader.cuh"

namespace tilewright::cuda::blackwell {

constexpr Config config_for(int dim) {
  return {.dim = dim, .stages = 256 / dim, .producer_registers = 56, .tcgen05 = true};
}

/// The tests also build it around a simpler softmax, which their verifier can follow.
template <int Dim, class Element, class Softmax = cuda::Softmax<Element>>
__global__ void __launch_bounds__(config_for(Dim).threads(), 1)
    attention_kernel(const __grid_constant__ Params params) {
  constexpr Config C = config_for(Dim);
  using Loader = hopper::TmaLoader<C, Element>;

  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<Storage<C>*>(shared_memory);
  const int warpgroup = uniform(static_cast<int>(threadIdx.x / kWarpgroupThreads));
  const int warp = uniform(static_cast<int>(threadIdx.x / 32 % 4));
  const bool issues = warpgroup == 1 && warp == 0;

  if (threadIdx.x == 0) storage.init_barriers();
  if (threadIdx.x == 32) Loader::prefetch_maps(params);
  // Before the scheduler lets the next kernel in (PDL), which could otherwise take it first.
  if (issues) storage.allocation.acquire();
  tcgen05::sync_cta();
  __syncwarp();  // As setmaxnreg requires.

  if (warpgroup < C.producers()) {
    ptx::give_up_registers<C.producer_registers>();
    if (warpgroup == 0) hopper::produce<C, Loader>(params, storage.common, warp);
    if (issues && ptx::elect()) Issuer<C, Element>(params, storage).run();
  } else {
    ptx::claim_registers<C.consumer_registers()>();
    ptx::pdl_wait();
    Consumer<C, Element, Softmax>(params, storage, warpgroup - C.producers(), warp).run();
  }

  __syncwarp();
  tcgen05::sync_cta();
  if (issues) storage.allocation.release();
}

}  // namespace tilewright::cuda::blackwell
