#include "ops/append_attention/hopper/kernel.cuh"

namespace tilewright::cuda::decode {
namespace {

template <class Element>
Kernel kernel_with(int dim) {
  if (dim == 64) return decode_kernel<Element, 64>;
  return dim == 128 ? decode_kernel<Element, 128> : decode_kernel<Element, 256>;
}

}  // namespace

Kernel kernel_for(DType dtype, int dim) {
  return dtype == DType::kFloat16 ? kernel_with<Half>(dim) : kernel_with<BFloat16>(dim);
}

}  // namespace tilewright::cuda::decode
