// What a consumer's thread accumulates.
#pragma once

#include "cuda/tile/chunk.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"

namespace tilewright::cuda::skinny_gemm {

/// Under a norm and 16-bit weights, eight neighbouring threads share the squares of every 16th row.
template <int Rows>
struct Sums {
  Accumulator<Rows> products;
  float squares[ceil_div(Rows, 16)] = {};

  static TW_DEVICE int row_of_squares(int i) {
    return (16 * i) + static_cast<int>(threadIdx.x / 8);
  }
};

template <class Element>
TW_DEVICE float sum_of_squares(const Chunk<Element> chunk) {
  float values[kChunkSize];
  chunk.to(values);
  float sum = 0.0F;
  TW_UNROLL for (const float value : values) sum = fmaf(value, value, sum);
  return sum;
}

/// Where a Reduction gathers them: each split's sums of squares, and then the products.
TW_DEVICE float* gathered_sums(const Plan& plan) {
  return reinterpret_cast<float*>(shared_memory() + plan.shared.sums_start);
}

}  // namespace tilewright::cuda::skinny_gemm
