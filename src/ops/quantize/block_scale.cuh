// Finds the scales that QuantizeProblem defines. Half a warp holds a scale block of 1 x 128, a
// chunk in each thread.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/strided.h"
#include "cuda/tile/chunk.cuh"

namespace tilewright::cuda {

inline constexpr int kScaleBlockThreads = kScaleBlock / kChunkSize;

TW_DEVICE float finite_magnitude(float x) { return fabsf(x) <= FLT_MAX ? fabsf(x) : 0.0F; }

/// It never falls as the magnitude rises, so the largest scale is that of the largest magnitude.
TW_DEVICE float scale_for(float magnitude, DType float8) {
  return fmaxf(magnitude / (float8 == DType::kFloat8E4M3 ? 448.0F : 57344.0F), FLT_MIN);
}

/// The scale of 1 x 128 values. All the threads that hold them must call this together.
TW_DEVICE float find_block_scale(const float (&values)[kChunkSize], DType float8) {
  float largest = 0;
  TW_UNROLL for (const float value : values) largest = fmaxf(largest, finite_magnitude(value));
  const unsigned lanes = 0xFFFFU << (threadIdx.x & kScaleBlockThreads);
  TW_UNROLL for (int distance = 1; distance < kScaleBlockThreads; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(lanes, largest, distance));
  }
  return scale_for(largest, float8);
}

/// The scale that covers a value, for scale blocks of 1 x 128.
TW_DEVICE float& block_scale_at(const Matrix& scales, std::int64_t batch, std::int64_t row,
                                std::int64_t column) {
  return static_cast<float*>(scales.data)[scales.offset(batch, row, column / kScaleBlock)];
}

}  // namespace tilewright::cuda
