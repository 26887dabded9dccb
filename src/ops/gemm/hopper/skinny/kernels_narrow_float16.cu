#include "ops/gemm/hopper/skinny/one_matrix.cuh"

namespace tilewright::cuda::skinny_gemm {

Kernel narrow_float16_kernel(int rows) { return kernel_with<Half, /*Narrow=*/true>(rows); }

}  // namespace tilewright::cuda::skinny_gemm
