#include "ops/gemm/hopper/skinny/one_matrix.cuh"

namespace tilewright::cuda::skinny_gemm {

Kernel narrow_bfloat16_kernel(int rows) { return kernel_with<BFloat16, /*Narrow=*/true>(rows); }

}  // namespace tilewright::cuda::skinny_gemm
