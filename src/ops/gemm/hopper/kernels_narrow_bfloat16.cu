#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel narrow_bfloat16_kernel() { return gemm_kernel<Input::kBFloat16, 4, /*Narrow=*/true>; }

}  // namespace tilewright::cuda::hopper_gemm
