#include "ops/gemm/portable/narrow_kernel.cuh"
#include "ops/gemm/portable/narrow_kernels.h"

namespace tilewright::cuda::portable_gemm {

NarrowKernel narrow_bfloat16_kernel(int rows) { return narrow_kernel_with<BFloat16>(rows); }

}  // namespace tilewright::cuda::portable_gemm
