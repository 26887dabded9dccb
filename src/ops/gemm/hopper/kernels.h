// The compiled kernels. They are spread over several files so that they compile in parallel.
#pragma once

#include "ops/gemm/hopper/params.h"

namespace tilewright::cuda::hopper_gemm {

Kernel float16_kernel(int subtiles);
Kernel bfloat16_kernel(int subtiles);
Kernel float8_kernel(int subtiles);
Kernel float8_narrow_scales_kernel(int subtiles);
Kernel float8_wide_kernel();
Kernel int8_kernel(int subtiles);
Kernel narrow_float16_kernel();
Kernel narrow_bfloat16_kernel();

}  // namespace tilewright::cuda::hopper_gemm
