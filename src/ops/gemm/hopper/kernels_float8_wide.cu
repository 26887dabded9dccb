#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel float8_wide_kernel() {
  return gemm_kernel<Input::kFloat8, 4, /*Narrow=*/false, /*Wide=*/true>;
}

}  // namespace tilewright::cuda::hopper_gemm
