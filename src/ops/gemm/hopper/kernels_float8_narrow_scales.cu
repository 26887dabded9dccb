#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel float8_narrow_scales_kernel(int subtiles) {
  return kernel_with<Input::kFloat8NarrowScales>(subtiles);
}

}  // namespace tilewright::cuda::hopper_gemm
