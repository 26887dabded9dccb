// The softmax stage of the self-test. Hopper and portable kernels share one Softmax, and differ in
// how they start it.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/attention/softmax.cuh"
#include "selftest/cuda/fragments.cuh"
#include "selftest/cuda/kernels.h"

namespace tilewright::cuda::selftest {

using stages::kSoftmaxKeys;

inline constexpr int kSoftmaxKvBlock = 64;
inline constexpr float kExponentScale = stages::kScale * ptx::kLog2E;

template <class Element, int Keys>
TW_DEVICE void widen(FragmentA<Keys>& from, Accumulator<Keys>& to) {
  to.for_each([&](float& value, int half, int i) {
    const auto bits = static_cast<std::uint16_t>(from.at(half, i) >> (i % 2 * 16));
    value = kIsHalf<Element> ? __half2float(__ushort_as_half(bits))
                             : __bfloat162float(__ushort_as_bfloat16(bits));
  });
}

/// Each CTA is one warp. It walks over all the keys of 16 rows, and keeps the probabilities of
/// one KV block where P V would be, so that they are rescaled and normalised as an output is.
template <class Element>
__global__ void softmax_kernel(const __grid_constant__ Operands operands) {
  const int first = static_cast<int>(blockIdx.x) * 16 * kSoftmaxKeys;
  const int kept_key = static_cast<int>(blockIdx.y) * kSoftmaxKvBlock;

  Softmax<Element> softmax{};
  FragmentA<kSoftmaxKvBlock> probabilities;
  Accumulator<kSoftmaxKvBlock> scores;
  Accumulator<kSoftmaxKvBlock> output{};
  TW_NO_UNROLL for (int key = operands.starts_hidden ? -kSoftmaxKvBlock : 0, step = 0;
                    key < kSoftmaxKeys; key += kSoftmaxKvBlock, ++step) {
    if (key < 0) {
      scores.for_each([](float& score, int, int) { score = -INFINITY; });
    } else {
      load(scores, static_cast<const float*>(operands.left) + first + key, kSoftmaxKeys);
    }
    if (step == 0) {
      softmax.start(scores, kExponentScale, probabilities);
    } else {
      softmax.update(scores, kExponentScale, probabilities, output);
    }
    if (key != kept_key) continue;
    widen<Element>(probabilities, output);
  }
  const Rescaling normaliser{
      {softmax.total(0, kExponentScale).factor, softmax.total(1, kExponentScale).factor}};
  normaliser.apply(output);
  store(output, operands.result + first + kept_key, kSoftmaxKeys);
}

}  // namespace tilewright::cuda::selftest
