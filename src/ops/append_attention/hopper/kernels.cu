#include "ops/append_attention/hopper/new_tokens.cuh"
#include "ops/attention/hopper/decode/attend.cuh"

namespace tilewright::cuda::decode {
namespace {

template <class Element, int Dim>
__global__ void __maxnreg__(registers_for(Dim))
    append_decode_kernel(const __grid_constant__ AppendParams params) {
  __shared__ OtherTokens others;
  const Pack pack(params);
  attend<Element, Dim>(params, pack, NewTokens<Element, Dim>(params, pack, others));
}

template <class Element, int Dim>
struct Kernels {
  static constexpr AppendKernel kKernel = append_decode_kernel<Element, Dim>;
};

}  // namespace

AppendKernel append_kernel_for(DType dtype, int dim) { return instance_for<Kernels>(dtype, dim); }

}  // namespace tilewright::cuda::decode
