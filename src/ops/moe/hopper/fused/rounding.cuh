// Rounds an fp8 product's input, as a QuantizeProblem does in blocks of 1 x 128.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "ops/quantize/block_scale.cuh"

namespace tilewright::cuda::fused_moe {

/// The chunk at a place in a matrix whose rows are contiguous and aligned.
template <class Element>
TW_DEVICE Chunk<Element>& chunk_at(const Matrix& matrix, int row, int column) {
  return *reinterpret_cast<Chunk<Element>*>(static_cast<Element*>(matrix.data) +
                                            (row * matrix.row) + column);
}

/// For a whole warp, of which each half holds a block. Its lanes stay together, which
/// find_block_scale() would not let them: the mainloop would lose its uniform registers.
template <class Value>
TW_DEVICE void store_rounded(Chunk<Value> chunk, const Matrix& codes, const Matrix& scales, int row,
                             int column, int columns, bool exists) {
  float values[kChunkSize];
  chunk.to(values);
  float largest = largest_finite(values);
  TW_UNROLL for (int apart = 1; apart < kScaleBlockThreads; apart *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, apart));
  }
  const float scale = scale_for(largest, DType::kFloat8E4M3);
  divide(values, scale);
  if (exists) chunk_at<Float8E4M3>(codes, row, column) = Chunk<Float8E4M3>::from(values);
  // Scales are read in fours, so a row's last one is repeated in its padding.
  const int block = column / kScaleBlock;
  const int copies = (block + 1) * kScaleBlock == columns ? 4 - (block % 4) : 1;
  const int copy = lane_index() % kScaleBlockThreads;
  if (exists && copy < copies)
    static_cast<float*>(scales.data)[(row * scales.row) + block + copy] = scale;
}

}  // namespace tilewright::cuda::fused_moe
