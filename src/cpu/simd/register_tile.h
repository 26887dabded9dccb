// The micro-kernel behind attention's two GEMMs, and gemm's own. It broadcasts scalars
// of one operand, at any strides, against vectors of the other, so no operand is ever transposed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

namespace tilewright::cpu {

/// What a GEMM does with the result's old value.
enum class Update : std::uint8_t { kReplace, kAdd, kRescaleColumns, kRescaleRows };

/// result[row][column] = sum over k of scalars(row, k) * vectors[k][column]
struct MicroGemm {
  const float* scalars;
  std::ptrdiff_t scalar_row, scalar_step;
  const float* vectors;
  float* result;
  std::ptrdiff_t vector_step, result_row;
  int rows, k;
  const float* rescale;
};

template <Update kUpdate, int kRows, int kVectors>
[[gnu::always_inline]] static inline void multiply_tile(const MicroGemm& gemm, int first_row) {
  // Each call sums from zero, which keeps rounding errors small over a long context.
  std::array<std::array<Vector, kVectors>, kRows> sums{};
  const float* scalars = gemm.scalars + (first_row * gemm.scalar_row);
  const float* vectors = gemm.vectors;
#pragma GCC unroll 4
  for (int k = 0; k < gemm.k; ++k) {
    for (int row = 0; row < kRows; ++row) {
      const Vector scalar = scalars[row * gemm.scalar_row];
      for (int v = 0; v < kVectors; ++v) sums[row][v] += scalar * load(vectors + (v * kLanes));
    }
    scalars += gemm.scalar_step;
    vectors += gemm.vector_step;
  }

#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* result = gemm.result + ((first_row + row) * gemm.result_row) + (v * kLanes);
      Vector sum = sums[row][v];
      if constexpr (kUpdate == Update::kAdd) {
        sum += load(result);
      } else if constexpr (kUpdate == Update::kRescaleColumns) {
        sum += load(result) * load(gemm.rescale + (v * kLanes));
      } else if constexpr (kUpdate == Update::kRescaleRows) {
        sum += load(result) * gemm.rescale[first_row + row];
      }
      store(sum, result);
    }
  }
}

template <Update kUpdate, int kVectors>
[[gnu::always_inline]] static inline void multiply_rows(const MicroGemm gemm) {
  constexpr int kRows = kVectors == 1 ? 8 : 4;  // Eight or more sums hide the latency of an FMA.
  int row = 0;
  if constexpr (kRegisters >= 32 && kUpdate == Update::kAdd && kVectors == 3) {
    for (; row + 8 <= gemm.rows; row += 8) multiply_tile<kUpdate, 8, kVectors>(gemm, row);
  }
  for (; row + kRows <= gemm.rows; row += kRows) multiply_tile<kUpdate, kRows, kVectors>(gemm, row);
  for (; row < gemm.rows; ++row) multiply_tile<kUpdate, 1, kVectors>(gemm, row);
}

/// Covers `columns`, rounded up to whole vectors, but no more than a panel's width.
template <Update kUpdate>
[[gnu::always_inline]] static inline void multiply(const MicroGemm& gemm, int columns) {
  static_assert(kPanelVectors == 3);
  if (columns > 2 * kLanes) {
    multiply_rows<kUpdate, 3>(gemm);
  } else if (columns > kLanes) {
    multiply_rows<kUpdate, 2>(gemm);
  } else {
    multiply_rows<kUpdate, 1>(gemm);
  }
}

}  // namespace tilewright::cpu
