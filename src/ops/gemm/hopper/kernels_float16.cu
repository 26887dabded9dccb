#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel float16_kernel(int subtiles) { return kernel_with<Input::kFloat16>(subtiles); }

}  // namespace tilewright::cuda::hopper_gemm
