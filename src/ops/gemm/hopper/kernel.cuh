// The Hopper kernel for dense and grouped GEMMs. It is persistent: one CTA stays on each SM for the
// whole launch. And it is warp-specialised, with three producer warps and one or two consumer
// warpgroups:
//
//     tile scheduler --tiles--> two TMA loaders --stages--> consumers --> output
//
// The consumers are cooperative: they share each tile, and run its mainloop and then its epilogue.
// docs/kernels/gemm.md explains the design.
#pragma once

#include <type_traits>

#include "ops/gemm/hopper/mainloop.cuh"
#include "ops/gemm/hopper/mainloop_fp8.cuh"
#include "ops/gemm/hopper/mainloop_narrow.cuh"
#include "ops/gemm/hopper/roles.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Input InputType, int Subtiles, bool Narrow = false, bool Wide = false>
__global__ void __maxnreg__((Config{InputType, Subtiles}.registers()))
    gemm_kernel(const __grid_constant__ Params params) {
  constexpr Config C{
      .input = InputType, .subtiles = Subtiles, .narrow_weights = Narrow, .wide = Wide};
  const int warpgroup = uniform(static_cast<int>(threadIdx.x / kWarpgroupThreads));
  const int warp = uniform(static_cast<int>(threadIdx.x / 32 % 4));

  if (warpgroup == params.shape.consumers()) {
    if constexpr (!C.small()) ptx::give_up_registers<40>();
    produce<C>(params, warp);
  } else {
    if (warpgroup == 0 && ptx::elect()) barriers().init<C>(params, warp);
    wait_for_barriers(params);
    if (threadIdx.x == 0 && params.tma_store) ptx::prefetch_tensor_map(params.out_map);
    if constexpr (!C.small()) ptx::claim_registers<232>();
    using Loop = std::conditional_t<C.float8(), Float8Mainloop<C>,
                                    std::conditional_t<Narrow, NarrowMainloop<C>, Mainloop<C>>>;
    consume<C, Loop>(params, {.consumer = warpgroup, .warp = warp});
  }
}

template <Input InputType>
auto kernel_with(int subtiles) {
  if constexpr (Config{InputType}.element_bytes() == 2) {
    if (subtiles == 5) return gemm_kernel<InputType, 5>;
  }
  return subtiles == 1 ? gemm_kernel<InputType, 1> : gemm_kernel<InputType, 4>;
}

}  // namespace tilewright::cuda::hopper_gemm
