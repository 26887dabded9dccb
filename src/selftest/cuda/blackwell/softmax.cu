// The softmax in the self-test's Blackwell form. As in attention, scores come from tensor memory,
// and the output is rescaled there.
#include "selftest/cuda/blackwell/stage.cuh"
#include "selftest/cuda/softmax.cuh"

namespace tilewright::cuda::selftest {
namespace blackwell {

/// A CTA walks over all the keys, and keeps the probabilities of one KV block as its output.
template <class Element>
__global__ void __launch_bounds__(kRows) softmax_kernel(const __grid_constant__ Operands operands) {
  auto& bench = shared_storage<Bench>();
  const tcgen05::Address first = bench.open(/*tiles=*/1);
  const int kept_key = static_cast<int>(blockIdx.x) * kKeys;

  TW_NO_UNROLL for (int fragment = 0; fragment < tcgen05::kFragments; ++fragment) {
    const int row = tcgen05::fragment_lane(fragment);
    const tcgen05::Address place = first.at(row, 0);
    const tcgen05::ResidentAccumulator<kKeys> output{first.at(row, kKeys)};
    Softmax<Element> softmax{};
    FragmentA<kKeys> probabilities;
    Accumulator<kKeys> values{};
    tcgen05::store(values, output.first);

    TW_NO_UNROLL for (int key = 0; key < kSoftmaxKeys; key += kKeys) {
      load(values, static_cast<const float*>(operands.left) + (row * kSoftmaxKeys) + key,
           kSoftmaxKeys);
      tcgen05::store(values, place);
      tcgen05::load(values, place);
      if (key == 0) {
        softmax.start(values, kExponentScale, probabilities);
      } else {
        softmax.update(values, kExponentScale, probabilities, output);
      }
      if (key != kept_key) continue;
      widen<Element>(probabilities, values);
      tcgen05::store(values, output.first);
    }
    const Rescaling normaliser{
        {softmax.total(0, kExponentScale).factor, softmax.total(1, kExponentScale).factor}};
    normaliser.apply(output);
  }
  copy_out(first.at(0, kKeys), kKeys, operands.result + kept_key, kSoftmaxKeys);
  bench.close();
}

}  // namespace blackwell

Kernel blackwell_softmax(DType dtype, int /*dim*/) {
  return {.function = dtype == DType::kFloat16 ? blackwell::softmax_kernel<Half>
                                               : blackwell::softmax_kernel<BFloat16>,
          .grid = dim3(kSoftmaxKeys / kKeys),
          .threads = kRows,
          .shared_bytes = sizeof(blackwell::Bench)};
}

}  // namespace tilewright::cuda::selftest
