// A GEMM's inner loops, and the data that they work on. simd.cpp builds them.
#pragma once

#include <cstdint>

#include "cpu/simd/kernels.h"
#include "tilewright/gemm.h"
#include "tilewright/packed_weights.h"

namespace tilewright::cpu {

/// Part of a GEMM's operand. Rows are padded with zeros to whole vectors.
template <class T>
struct SliceOf {
  const T* data;
  std::int64_t stride;
  int rows, columns;
};
using Slice = SliceOf<float>;

/// The most rows of b in `add_outer_products`.
inline constexpr int kPanelK = 128;
/// `add_dots` takes b's rows this many at a time.
inline constexpr int kDotColumns = 4;

/// With no more rows than this, a GEMM is bound by reading b, and nothing is worth packing.
inline constexpr int kFewRows = 8;

/// With no more rows than this, packed weights are not worth storing once they have been widened.
inline constexpr int kFewPackedRows = 4;
/// The most rows in a PackedSlice. Their 16-bit scales fill a cache line for each group.
inline constexpr int kPackedPanel = 32;
/// An odd number of cache lines, so that one row's scales fall into different sets.
inline constexpr int kPackedPanelStride = 48;

/// Rows of packed weights, along one k-block.
struct PackedSlice {
  const std::uint8_t* codes;
  std::int64_t stride;
  int rows, bytes;
  /// By (group, row), kPackedPanelStride to a group. `zeros` may be null.
  const float *scales, *zeros;
  int group_shift;
  WeightFormat format;
};

struct GemmLoops {
  /// acc += a b. Each row of `acc` has room for whole vectors.
  void (*add_outer_products)(const Slice& a, const Slice& b, float* acc, int stride);
  /// acc += a b^T
  void (*add_dots)(const Slice& a, const Slice& b, float* acc, int stride);
  /// The same for few rows, with b where the caller keeps it: fp32 or bf16, and not yet in a cache.
  void (*stream_dots)(const Slice& a, const SliceOf<void>& b, DType dtype, float* acc, int stride);
  /// The same for packed weights, and 1 to kFewPackedRows rows of a in PackedReader's order.
  void (*stream_packed_dots)(const Slice& a, const PackedSlice& b, float* acc, int stride);
  /// The true values of one row, in that order, but for any global scale.
  void (*widen)(const PackedSlice& b, int row, float* to);
  /// In place. `values` has room for whole vectors.
  void (*activate)(Activation activation, float silu_alpha, float* values, int count);
};

using GemmKernels = KernelsWith<GemmLoops>;

}  // namespace tilewright::cpu
