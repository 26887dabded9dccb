#include "ops/gemm/portable/narrow_kernel.cuh"
#include "ops/gemm/portable/narrow_kernels.h"

namespace tilewright::cuda::portable_gemm {

NarrowKernel narrow_float16_kernel(int rows) { return narrow_kernel_with<Half>(rows); }

}  // namespace tilewright::cuda::portable_gemm
