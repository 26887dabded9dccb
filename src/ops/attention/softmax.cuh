// An online softmax that is exact for any finite logits, yet keeps no running maximum.
//
// Softmax may subtract any reference from a row; the maximum only serves to keep exp() in range. So
// the first KV block's maximum stays the reference for as long as it will do. Later KV blocks go
// straight to exp(), and their sum, which we need anyway, shows whether a probability outgrew its
// 16-bit type. Only then is the KV block done again, from its true maximum. The common path has no
// maximum and no rescaling of the output: about a third fewer instructions.
#pragma once

#include <cmath>

#include "cuda/ptx/math.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace tilewright::cuda {

/// A row's denominator, exp(peak) x sum. The parts are kept apart because a huge peak would
/// swallow log(sum).
struct alignas(8) Denominator {
  float peak;
  float sum;
};

/// What turns a row of accumulated P V into the result.
struct RowTotal {
  float factor;  ///< 0 for a row that saw no key.
  float lse;

  static TW_DEVICE RowTotal of(Denominator denominator) {
    const auto [peak, sum] = denominator;
    return {.factor = sum == 0.0F ? 0.0F : ptx::reciprocal(sum),
            .lse = peak + (ptx::log2(sum) * ptx::kLn2)};
  }

  /// Adds an attention sink: one more logit in the denominator, with no value.
  TW_DEVICE void add_sink(float sink) {
    if (sink == INFINITY) sink = NAN;  // As in any softmax, it would meet inf - inf.
    const float lesser = lse == sink ? 1.0F : ptx::exp2(-fabsf(lse - sink) * ptx::kLog2E);
    factor *= (lse >= sink ? 1.0F : lesser) * ptx::reciprocal(1.0F + lesser);
    lse = fmaxf(lse, sink) + (ptx::log2(1.0F + lesser) * ptx::kLn2);
  }
};

/// What a thread's two rows of the output were multiplied by, when their reference rose.
struct alignas(8) Rescaling {
  float factor[2] = {1.0F, 1.0F};

  /// To an Accumulator, in registers or in tensor memory.
  template <class Output>
  TW_DEVICE void apply(Output& output) const {
    output.for_each([&](float& value, int half, int) { value *= factor[half]; });
  }
};

/// Rounding `reference x scale` shifts a whole row. Up to this size the shift is under 2^-14.
inline constexpr float kLargestOffset = 0x1p10F;

template <int Keys>
TW_DEVICE float row_max(const Accumulator<Keys>& scores, int half) {
  float even = scores.at(half, 0);
  float odd = scores.at(half, 1);
  TW_UNROLL for (int i = 2; i < Keys / 4; i += 2) {
    even = fmaxf(even, scores.at(half, i));
    odd = fmaxf(odd, scores.at(half, i + 1));
  }
  return max_across_row(fmaxf(even, odd));
}

/// Subtracting -inf from a hidden score would make NaN.
TW_DEVICE float finite_or_zero(float x) { return x == -INFINITY ? 0.0F : x; }

/// Raises a thread's two references to at least `peaks`, and rescales their sums.
TW_DEVICE Rescaling raise_reference(float (&reference)[2], float (&sum)[2], const float (&peaks)[2],
                                    float scale) {
  Rescaling rescaling;
  TW_UNROLL for (int half = 0; half < 2; ++half) {
    const float raised = fmaxf(reference[half], peaks[half]);
    rescaling.factor[half] = ptx::exp2((reference[half] - finite_or_zero(raised)) * scale);
    reference[half] = raised;
    sum[half] *= rescaling.factor[half];
  }
  return rescaling;
}

/// The state of a warp's 16 rows. In every call, `scale` x score is the logit in base 2; it is
/// positive, and the same throughout. Hidden scores are -inf.
template <class Element>
class Softmax {
 public:
  /// Takes the rows' first KV block.
  template <int Keys, int Room>
  TW_DEVICE void start(Accumulator<Keys>& scores, float scale, FragmentA<Room>& probabilities) {
    TW_UNROLL for (int half = 0; half < 2; ++half) reference_[half] = row_max(scores, half);
    exponentiate_with_care(scores, scale, probabilities, sum_);
  }

  /// Takes a further KV block. `output` holds the P V of all earlier ones.
  template <int Keys, class Output>
  TW_DEVICE Rescaling update(Accumulator<Keys>& scores, float scale, FragmentA<Keys>& probabilities,
                             Output& output) {
    Rescaling rescaling;
    float kv_block_sum[2];
    exponentiate(scores, scale, offset_, probabilities, kv_block_sum);
    const bool fits = kv_block_sum[0] + kv_block_sum[1] <= kLargestProbability;  // False for NaN.
    if (!__all_sync(kAllLanes, fits)) [[unlikely]] {
      rescaling =
          raise_reference(reference_, sum_, {row_max(scores, 0), row_max(scores, 1)}, scale);
      rescaling.apply(output);
      exponentiate_with_care(scores, scale, probabilities, kv_block_sum);
    }
    sum_[0] += kv_block_sum[0];
    sum_[1] += kv_block_sum[1];
    return rescaling;
  }

  [[nodiscard]] TW_DEVICE Denominator denominator(int half, float scale) const {
    return {.peak = reference_[half] * (scale * ptx::kLn2), .sum = sum_across_row(sum_[half])};
  }

  [[nodiscard]] TW_DEVICE RowTotal total(int half, float scale) const {
    return RowTotal::of(denominator(half, scale));
  }

 private:
  /// bf16 could hold more, but the sums of P V need headroom.
  static constexpr float kLargestProbability = kIsHalf<Element> ? 0x1p15F : 0x1p24F;

  /// Leaves the scores as they are, for a second try.
  template <int Keys, int Room>
  static TW_DEVICE void exponentiate(const Accumulator<Keys>& scores, float scale,
                                     const float (&offset)[2], FragmentA<Room>& probabilities,
                                     float (&sum)[2]) {
    TW_UNROLL for (int i = 0; i < Keys / 4; i += 2) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const float even = ptx::exp2(fmaf(scores.at(half, i), scale, -offset[half]));
        const float odd = ptx::exp2(fmaf(scores.at(half, i + 1), scale, -offset[half]));
        probabilities.at(half, i) = pack<Element>(even, odd);
        sum[half] = i == 0 ? even + odd : sum[half] + (even + odd);
      }
    }
  }

  /// For a reference that is at least the KV block's maximum. A huge reference cannot be folded
  /// into an FMA, nor can -inf, which means that the row has seen no key. Such a row subtracts
  /// first, and its offset of -inf makes the next KV block's first try fail, so that it comes here
  /// again.
  template <int Keys, int Room>
  TW_DEVICE void exponentiate_with_care(Accumulator<Keys>& scores, float scale,
                                        FragmentA<Room>& probabilities, float (&sum)[2]) {
    float offset[2];
    bool folds[2];
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      offset[half] = offset_[half] = reference_[half] * scale;
      folds[half] = fabsf(offset[half]) <= kLargestOffset;
    }
    if (!__all_sync(kAllLanes, folds[0] && folds[1])) [[unlikely]] {
      float subtrahend[2] = {0.0F, 0.0F};
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        if (folds[half]) continue;
        subtrahend[half] = finite_or_zero(reference_[half]);
        offset[half] = 0.0F;
        offset_[half] = -INFINITY;
      }
      scores.for_each([&](float& score, int half, int) { score -= subtrahend[half]; });
    }
    exponentiate(scores, scale, offset, probabilities, sum);
  }

  float reference_[2];  ///< A score of the row, or -inf while it has seen no key.
  float offset_[2];     ///< reference x scale, or -inf.
  float sum_[2];        ///< Of this thread's part of the row.
};

}  // namespace tilewright::cuda
