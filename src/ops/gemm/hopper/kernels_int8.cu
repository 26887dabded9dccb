#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel int8_kernel(int subtiles) { return kernel_with<Input::kInt8>(subtiles); }

}  // namespace tilewright::cuda::hopper_gemm
