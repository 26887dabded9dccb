#include "cuda/gemm/hopper/kernel.cuh"
#include "cuda/gemm/hopper/kernels.h"

namespace tilewright::cuda::hopper_gemm {

Kernel float8_kernel(bool small) {
  return small ? gemm_kernel<Input::kFloat8, true> : gemm_kernel<Input::kFloat8, false>;
}

}  // namespace tilewright::cuda::hopper_gemm
