// The Blackwell kernel for dense and grouped GEMMs in fp16 and bf16. Verified, never run: see
// docs/kernels/blackwell.md. It is the persistent, warp-specialised Hopper kernel around another
// mainloop, which the fourth producer warp issues:
//
//     tile scheduler --> two TMA loaders --stages--> issuer --tensor memory--> consumers --> output
#include "ops/gemm/blackwell/kernel.h"
#include "ops/gemm/blackwell/mainloop.cuh"
#include "ops/gemm/hopper/roles.cuh"

namespace tilewright::cuda::blackwell_gemm {

/// For a whole warp, which also owns the tensor memory. The loaders let the next kernel in (PDL)
/// only after this has its allocation, so that kernel cannot take it first.
TW_DEVICE void issue(const Params& params) {
  if (ptx::elect()) {
    header().of_accumulators.init(/*writers=*/1, /*readers=*/kConsumerWarps);
    ptx::fence_mbarrier_init();
  }
  header().allocation.acquire();
  __threadfence_block();  // For the allocation's address: a cluster's barrier here is relaxed.
  tcgen05::sync([&] { wait_for_barriers(params); });
  if (ptx::elect()) Issuer(params).run();
  tcgen05::sync([] { __syncwarp(); });
  header().allocation.release();
}

__global__ void __maxnreg__(kConfig.registers())
    gemm_kernel(const __grid_constant__ Params params) {
  constexpr int kIssuingWarp = 3;
  const int warpgroup = uniform(static_cast<int>(threadIdx.x / kWarpgroupThreads));
  const int warp = uniform(static_cast<int>(threadIdx.x / 32 % 4));

  if (warpgroup == kConsumerWarps / 4) {
    ptx::give_up_registers<40>();
    warp == kIssuingWarp ? issue(params) : hopper_gemm::produce<kConfig>(params, warp);
  } else {
    if (warpgroup == 0 && ptx::elect()) barriers().init<kConfig>(params, warp);
    tcgen05::sync([&] { wait_for_barriers(params); });
    if (threadIdx.x == 0 && params.tma_store) ptx::prefetch_tensor_map(params.out_map);
    __syncwarp();  // As setmaxnreg requires.
    ptx::claim_registers<232>();
    hopper_gemm::consume<kConfig, Mainloop>(params, Mainloop::warp_tile(warpgroup));
  }
}

hopper_gemm::Kernel kernel() { return gemm_kernel; }

}  // namespace tilewright::cuda::blackwell_gemm
