#include "cuda/gemm/hopper/kernel.cuh"
#include "cuda/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel float16_kernel(bool small) {
  return small ? gemm_kernel<Input::kFloat16, true> : gemm_kernel<Input::kFloat16, false>;
}

}  // namespace tilewright::cuda::hopper_gemm
