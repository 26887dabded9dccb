// The compiled kernels for narrow weights, by a tile's rows: 8, 16 or 64. They are spread over two
// files so that they compile in parallel.
#pragma once

#include "ops/gemm/portable/narrow_plan.h"

namespace tilewright::cuda::portable_gemm {

using NarrowKernel = void (*)(NarrowPlan);

NarrowKernel narrow_float16_kernel(int rows);
NarrowKernel narrow_bfloat16_kernel(int rows);

}  // namespace tilewright::cuda::portable_gemm
