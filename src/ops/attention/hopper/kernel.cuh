// The Hopper attention kernel. It is persistent: its CTAs stay on their SMs for the whole launch.
// It is warp-specialised: the producer warpgroup's four warps schedule and load, and the consumer
// warpgroups compute.
//
//     tile scheduler --tiles--> Q, K and V loaders --shared memory--> consumers --> output
//
// docs/kernels/attention.md explains the design. The main loop is in consumer.cuh.
#pragma once

#include <type_traits>

#include "cuda/ptx/grid.cuh"
#include "ops/attention/hopper/consumer.cuh"
#include "ops/attention/hopper/paged_loader.cuh"
#include "ops/attention/hopper/producers.cuh"
#include "ops/attention/hopper/tma_loader.cuh"
#include "ops/attention/hopper/transposer.cuh"
#include "ops/attention/hopper/wide_consumer.cuh"
#include "ops/attention/hopper/widener.cuh"

namespace tilewright::cuda::hopper {

/// nvcc 13.0 writes a broken host stub for a kernel whose own template argument is a Config.
template <Config C, class ElementType>
struct Instance {
  static constexpr Config kConfig = C;
  using Element = ElementType;
};

/// All of the kernel. `convert(storage)` is the job of a second producer warpgroup, if there is
/// one.
template <Config C, class Element, class Convert>
TW_DEVICE void attend(const Params& params, Convert convert) {
  using Loader = std::conditional_t<C.transport == Transport::kTma, TmaLoader<C, Element>,
                                    PagedLoader<C, Element>>;

  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<Storage<C>*>(shared_memory);
  const int warpgroup = uniform(static_cast<int>(threadIdx.x / kWarpgroupThreads));
  // Each role finds its own: a value that all share is spilled for all if one is short of
  // registers.
  const auto warp = [] { return uniform(static_cast<int>(threadIdx.x / 32 % 4)); };

  if (threadIdx.x == 0) storage.init_barriers();
  if (threadIdx.x == 32) Loader::prefetch_maps(params);
  C.cluster == 1 ? __syncthreads() : ptx::cluster_sync();
  TileScheduler<C>(params, storage).plan();

  if (warpgroup == 0) {
    ptx::give_up_registers<C.producer_registers>();
    produce<C, Loader>(params, storage, warp());
  } else if (warpgroup < C.producers()) {
    ptx::give_up_registers<C.second_producer_registers>();
    convert(storage);
  } else if constexpr (C.wide()) {
    WideConsumer<C, Element, Loader>(params, storage, warpgroup - C.producers(), warp()).run();
  } else {
    ptx::claim_registers<C.consumer_registers()>();
    ptx::pdl_wait();
    Consumer<C, Element, Loader>(params, storage, warpgroup - C.producers(), warp()).run();
  }

  if constexpr (C.cluster > 1) {  // The other CTA may yet arrive on our barriers.
    __syncwarp();
    ptx::cluster_sync();
  }
}

template <class Instance>
__global__ void __launch_bounds__(Instance::kConfig.threads(), Instance::kConfig.ctas_per_sm)
    attention_kernel(const __grid_constant__ Params params) {
  attend<Instance::kConfig, typename Instance::Element>(params, [&]<Config C>(Storage<C>& storage) {
    if constexpr (C.widens()) run_widener<C>(params, storage);
    if constexpr (C.multiplies_float8()) run_transposer<C>(storage);
  });
}

}  // namespace tilewright::cuda::hopper
