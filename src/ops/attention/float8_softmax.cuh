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

/// Has Softmax's interface. But for a KV block after the first, measure() comes first, and then
/// promote() of the one before. So the maxima are found while that one's P V runs, and its
/// promotion fills the gaps between this one's exponentials.
class Float8Softmax {
 public:
  template <int Keys, int Room>
  TW_DEVICE void start(Accumulator<Keys>& scores, float scale, FragmentA<Room>& probabilities) {
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      reference_[half] = peak_[half] = row_max(scores, half);
      sum_[half] = 0.0F;
    }
    if (!__all_sync(kAllLanes, folds(0, scale) && folds(1, scale))) [[unlikely]]
      subtract_peaks(scores, scale);
    exponentiate(scores, scale, probabilities);
  }

  template <int Keys, int Columns>
  TW_DEVICE void measure(Accumulator<Keys>& scores, float scale, Accumulator<Columns>& output) {
    TW_UNROLL for (int half = 0; half < 2; ++half) peak_[half] = row_max(scores, half);
    const float rise = fmaxf(peak_[0] - reference_[0], peak_[1] - reference_[1]) * scale;
    if (__any_sync(kAllLanes, rise > kLargestRise || !folds(0, scale) || !folds(1, scale)))
        [[unlikely]] {
      const Rescaling rescaling = raise_reference(reference_, sum_, peak_, scale);
      rescaling.apply(output);
      TW_UNROLL for (int half = 0; half < 2; ++half) weight_[half] *= rescaling.factor[half];
      subtract_peaks(scores, scale);
    }
  }

  template <int Keys, class Output>
  TW_DEVICE void update(Accumulator<Keys>& scores, float scale, FragmentA<Keys / 2>& probabilities,
                        Output& /*output*/) {
    exponentiate(scores, scale, probabilities);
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

  /// Whether a row's maximum is small enough to be subtracted within an FMA.
  [[nodiscard]] TW_DEVICE bool folds(int half, float scale) const {
    return fabsf(peak_[half] * scale) <= kLargestOffset;
  }

  template <int Keys>
  TW_DEVICE void subtract_peaks(Accumulator<Keys>& scores, float scale) const {
    scores.for_each([&](float& score, int half, int) {
      score -= folds(half, scale) ? 0.0F : finite_or_zero(peak_[half]);
    });
  }

  /// A thread's four keys in each 16 go into one word, though the MMA takes them for neighbours. V
  /// is put in the same order: see hopper/transposer.cuh.
  template <int Keys, int Room>
  TW_DEVICE void exponentiate(const Accumulator<Keys>& scores, float scale,
                              FragmentA<Room>& probabilities) {
    float offset[2];
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      offset[half] = folds(half, scale) ? peak_[half] * scale : 0.0F;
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
      weight_[half] =
          ptx::exp2(fmaf(peak_[half] - finite_or_zero(reference_[half]), scale, -kPeakExponent));
      sum_[half] = fmaf(sum[half], weight_[half], sum_[half]);
    }
  }

  float reference_[2];  ///< A score of the row, or -inf while it has seen no key.
  float sum_[2];        ///< Of this thread's part of the row.
  float peak_[2];       ///< The latest KV block's maximum.
  float weight_[2];     ///< Of the latest KV block's probabilities, against the reference.
};

}  // namespace tilewright::cuda
