// Finds the scales that QuantizeProblem defines. A `strip` is 128 neighbouring values of a row, of
// which each thread of half a warp holds a chunk.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/strided.h"
#include "cuda/tile/chunk.cuh"

namespace tilewright::cuda {

inline constexpr int kStripThreads = kScaleBlock / kChunkSize;

TW_DEVICE float finite_magnitude(float x) { return fabsf(x) <= FLT_MAX ? fabsf(x) : 0.0F; }

/// It never falls as the magnitude rises.
TW_DEVICE float scale_for(float magnitude, DType float8) {
  return fmaxf(magnitude / (float8 == DType::kFloat8E4M3 ? 448.0F : 57344.0F), FLT_MIN);
}

/// All the threads of a strip must call this together.
TW_DEVICE float scale_of_strip(const float (&values)[kChunkSize], DType float8) {
  float largest = 0;
  TW_UNROLL for (const float value : values) largest = fmaxf(largest, finite_magnitude(value));
  const unsigned lanes = 0xFFFFU << (threadIdx.x & kStripThreads);
  TW_UNROLL for (int distance = 1; distance < kStripThreads; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(lanes, largest, distance));
  }
  return scale_for(largest, float8);
}

/// The scale that covers a value, for blocks of 1 x 128.
TW_DEVICE float& strip_scale(const Matrix& scales, std::int64_t batch, std::int64_t row,
                             std::int64_t column) {
  return static_cast<float*>(scales.data)[scales.offset(batch, row, column / kScaleBlock)];
}

}  // namespace tilewright::cuda
