// The attention kernels, around a softmax that the verifier can follow: P is exp(logit), with no
// maximum and no sum. So the output is masked exp(Q K) V, and all else is the kernel's own code.
#include "ops/attention/blackwell/kernel.cuh"

namespace tilewright::cuda::blackwell {

/// Every step halves all weights, so that the output is rescaled as often as it can be.
template <class Element>
class PlainSoftmax {
 public:
  template <int Keys>
  TW_DEVICE void start(Accumulator<Keys>& scores, float scale, FragmentA<Keys>& probabilities) {
    weight_ = 1.0F;
    exponentiate(scores, scale, probabilities);
  }

  template <int Keys, class Output>
  TW_DEVICE void update(Accumulator<Keys>& scores, float scale, FragmentA<Keys>& probabilities,
                        Output& output) {
    weight_ *= 0.5F;
    Rescaling{{0.5F, 0.5F}}.apply(output);
    exponentiate(scores, scale, probabilities);
  }

  [[nodiscard]] TW_DEVICE Denominator denominator(int /*half*/, float /*scale*/) const {
    return {.peak = 0.0F, .sum = weight_};
  }

 private:
  template <int Keys>
  TW_DEVICE void exponentiate(Accumulator<Keys>& scores, float scale, FragmentA<Keys>& to) const {
    scores.for_each([&](float& score, int, int) { score = weight_ * ptx::exp2(score * scale); });
    TW_UNROLL for (int i = 0; i < Keys / 4; i += 2) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        to.at(half, i) = pack<Element>(scores.at(half, i), scores.at(half, i + 1));
      }
    }
  }

  float weight_;
};

template __global__ void attention_kernel<64, Half, PlainSoftmax<Half>>(const
                                                                        __grid_constant__ Params);
template __global__ void attention_kernel<64, BFloat16, PlainSoftmax<BFloat16>>(
    const __grid_constant__ Params);
template __global__ void attention_kernel<128, Half, PlainSoftmax<Half>>(const
                                                                         __grid_constant__ Params);
template __global__ void attention_kernel<128, BFloat16, PlainSoftmax<BFloat16>>(
    const __grid_constant__ Params);

}  // namespace tilewright::cuda::blackwell
