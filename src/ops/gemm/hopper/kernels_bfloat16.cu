#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel bfloat16_kernel(int subtiles) { return kernel_with<Input::kBFloat16>(subtiles); }

}  // namespace tilewright::cuda::hopper_gemm
