// Finds the scales that QuantizeProblem defines. Half a warp holds 128 values of a row, a chunk in
// each thread: one scale block of 1 x 128, or four of 1 x 32.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/strided.h"
#include "cuda/tile/chunk.cuh"

namespace tilewright::cuda {

inline constexpr int kScaleBlockThreads = kScaleBlock / kChunkSize;

TW_DEVICE float finite_magnitude(float x) { return fabsf(x) <= FLT_MAX ? fabsf(x) : 0.0F; }

template <int Count>
TW_DEVICE float largest_finite(const float (&values)[Count]) {
  float largest = 0;
  TW_UNROLL for (const float value : values) largest = fmaxf(largest, fabsf(value));
  if (largest <= FLT_MAX) [[likely]]
    return largest;
  largest = 0;
  TW_UNROLL for (const float value : values) largest = fmaxf(largest, finite_magnitude(value));
  return largest;
}

/// It never falls as the magnitude rises, so the largest scale is that of the largest magnitude.
TW_DEVICE float scale_for(float magnitude, DType float8) {
  return fmaxf(magnitude / (float8 == DType::kFloat8E4M3 ? 448.0F : 57344.0F), FLT_MIN);
}

/// The scale of the thread's block, whose `width` is 32 or 128. Half a warp must call this
/// together.
TW_DEVICE float find_block_scale(const float (&values)[kChunkSize], DType float8, int width) {
  const unsigned threads = width / kChunkSize;
  const unsigned lanes = ((1U << threads) - 1) << (threadIdx.x & (32 - threads));
  // Positive floats are ordered as their bits are.
  const unsigned largest = __reduce_max_sync(lanes, __float_as_uint(largest_finite(values)));
  return scale_for(__uint_as_float(largest), float8);
}

/// Exactly values / scale, but that infinities become NaN. One reciprocal serves all of them: a
/// product with it is corrected by its remainder, unless that could underflow.
template <int Count>
TW_DEVICE void divide(float (&values)[Count], float scale) {
  if (scale < 0x1p-60F) [[unlikely]] {
    TW_UNROLL for (float& value : values) value /= scale;
    return;
  }
  const float reciprocal = __frcp_rn(scale);
  TW_UNROLL for (float& value : values) {
    const float rough = value * reciprocal;
    value = fmaf(-fmaf(rough, scale, -value), reciprocal, rough);
  }
}

/// Whether the chunk at `column` is the first of a block, in a row of `columns` values.
TW_DEVICE bool starts_block(std::int64_t column, int columns, int width) {
  return (column & (width - 1)) == 0 && column < columns;
}

/// The scale that covers a value, for scale blocks of 1 x `width`.
TW_DEVICE float& block_scale_at(const Matrix& scales, std::int64_t batch, std::int64_t row,
                                std::int64_t column, int width) {
  const auto block = width == kScaleBlock ? column / kScaleBlock : column / kSmallScaleBlock;
  return static_cast<float*>(scales.data)[scales.offset(batch, row, block)];
}

}  // namespace tilewright::cuda
