#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel float16_kernel(int pieces) { return kernel_with<Input::kFloat16>(pieces); }

}  // namespace tilewright::cuda::hopper_gemm
