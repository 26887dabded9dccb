// An online softmax whose probabilities are e4m3, and in which faint keys still count.
//
// e4m3 spans only 2^18, and an fp8 MMA sums with about 14 bits. Held against the row's maximum, the
// 100,000 faint keys beside a loud one would be lost to either. So each KV block is scaled to its
// own maximum, and its P V starts from zero. That product is then promoted: added to the output in
// fp32, times the KV block's weight in the row.
#pragma once

#include <cuda_fp8.h>

#include <cmath>
#include <cstdint>

#include "ops/attention/softmax.cuh"

namespace tilewright::cuda {

/// Has Softmax's interface, and promote().
class Float8Softmax {
 public:
  template <int Keys, int Room>
  TW_DEVICE void start(Accumulator<Keys>& scores, float scale, FragmentA<Room>& probabilities) {
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      reference_[half] = row_max(scores, half);
      sum_[half] = 0.0F;
    }
    exponentiate(scores, scale, reference_, probabilities);
  }

  template <int Keys, int Columns>
  TW_DEVICE void update(Accumulator<Keys>& scores, float scale, FragmentA<Keys / 2>& probabilities,
                        Accumulator<Columns>& output) {
    const float peaks[2] = {row_max(scores, 0), row_max(scores, 1)};
    const float rise = fmaxf(peaks[0] - reference_[0], peaks[1] - reference_[1]) * scale;
    if (__any_sync(kAllLanes, rise > kLargestRise)) [[unlikely]] {
      raise_reference(reference_, sum_, peaks, scale).apply(output);
    }
    exponentiate(scores, scale, peaks, probabilities);
  }

  /// Adds the latest KV block's P V to the output.
  template <int Columns>
  TW_DEVICE void promote(const Accumulator<Columns>& product, Accumulator<Columns>& output) const {
    output.for_each([&](float& value, int half, int i) {
      value = fmaf(product.at(half, i), weight_[half], value);
    });
  }

  [[nodiscard]] TW_DEVICE Denominator denominator(int half, float scale) const {
    return {.peak = reference_[half] * (scale * ptx::kLn2), .sum = sum_across_row(sum_[half])};
  }

 private:
  static constexpr float kPeakExponent = 8;  ///< A KV block's maximum becomes 256, of e4m3's 448.
  static constexpr float kLargestRise = 24;  ///< Of a maximum over the reference, in base 2.

  /// A thread's four keys in each 16 go into one word, though the MMA takes them for neighbours. V
  /// is put in the same order: see hopper/transposer.cuh.
  template <int Keys, int Room>
  TW_DEVICE void exponentiate(Accumulator<Keys>& scores, float scale, const float (&peaks)[2],
                              FragmentA<Room>& probabilities) {
    float offset[2];
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      offset[half] = finite_or_zero(peaks[half]) * scale;
      weight_[half] =
          ptx::exp2(fmaf(peaks[half] - finite_or_zero(reference_[half]), scale, -kPeakExponent));
    }
    if (__any_sync(kAllLanes, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargestOffset))
        [[unlikely]] {
      scores.for_each([&](float& score, int half, int) { score -= finite_or_zero(peaks[half]); });
      offset[0] = offset[1] = 0.0F;
    }
    float sum[2];
    TW_UNROLL for (int i = 0; i < Keys / 4; i += 4) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const auto at = [&](int j) {
          return ptx::exp2(fmaf(scores.at(half, i + j), scale, kPeakExponent - offset[half]));
        };
        const float4 p{at(0), at(1), at(2), at(3)};
        probabilities.at(half, i / 2) = __nv_fp8x4_e4m3(p).__x;
        const float of_four = (p.x + p.y) + (p.z + p.w);
        sum[half] = i == 0 ? of_four : sum[half] + of_four;
      }
    }
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      sum_[half] = fmaf(sum[half], weight_[half], sum_[half]);
    }
  }

  float reference_[2];  ///< A score of the row, or -inf while it has seen no key.
  float sum_[2];        ///< Of this thread's part of the row.
  float weight_[2];     ///< Of the latest KV block's probabilities, against the reference.
};

}  // namespace tilewright::cuda
