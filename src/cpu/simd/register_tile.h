// The register tile behind attention's two products and a matrix product's. It broadcasts scalars
// of one operand, at any strides, against vectors of the other, so no operand is ever transposed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

namespace tilewright::cpu {

/// What a product does with the result's old value.
enum class Update : std::uint8_t { kReplace, kAdd, kRescaleColumns, kRescaleRows };

/// result[row][column] = sum over k of scalars(row, k) * vectors[k][column]
struct Product {
  const float* scalars;
  std::ptrdiff_t scalar_row, scalar_step;
  const float* vectors;
  float* result;
  std::ptrdiff_t vector_step, result_row;
  int rows, depth;
  const float* rescale;
};

template <Update kUpdate, int kRows, int kVectors>
[[gnu::always_inline]] static inline void multiply_tile(const Product& product, int first_row) {
  // Each block is summed from zero, which keeps rounding errors small over a long context.
  std::array<std::array<Vector, kVectors>, kRows> sums{};
  const float* scalars = product.scalars + (first_row * product.scalar_row);
  const float* vectors = product.vectors;
#pragma GCC unroll 4
  for (int k = 0; k < product.depth; ++k) {
    for (int row = 0; row < kRows; ++row) {
      const Vector scalar = scalars[row * product.scalar_row];
      for (int v = 0; v < kVectors; ++v) sums[row][v] += scalar * load(vectors + (v * kLanes));
    }
    scalars += product.scalar_step;
    vectors += product.vector_step;
  }

#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* result = product.result + ((first_row + row) * product.result_row) + (v * kLanes);
      Vector sum = sums[row][v];
      if constexpr (kUpdate == Update::kAdd) {
        sum += load(result);
      } else if constexpr (kUpdate == Update::kRescaleColumns) {
        sum += load(result) * load(product.rescale + (v * kLanes));
      } else if constexpr (kUpdate == Update::kRescaleRows) {
        sum += load(result) * product.rescale[first_row + row];
      }
      store(sum, result);
    }
  }
}

template <Update kUpdate, int kVectors>
[[gnu::always_inline]] static inline void multiply_rows(const Product product) {
  constexpr int kRows = kVectors == 1 ? 8 : 4;  // Eight or more sums hide the latency of an FMA.
  int row = 0;
  if constexpr (kRegisters >= 32 && kUpdate == Update::kAdd && kVectors == 3) {
    for (; row + 8 <= product.rows; row += 8) multiply_tile<kUpdate, 8, kVectors>(product, row);
  }
  for (; row + kRows <= product.rows; row += kRows)
    multiply_tile<kUpdate, kRows, kVectors>(product, row);
  for (; row < product.rows; ++row) multiply_tile<kUpdate, 1, kVectors>(product, row);
}

/// Covers `columns`, rounded up to whole vectors, but no more than a panel's width.
template <Update kUpdate>
[[gnu::always_inline]] static inline void multiply(const Product& product, int columns) {
  static_assert(kPanelVectors == 3);
  if (columns > 2 * kLanes) {
    multiply_rows<kUpdate, 3>(product);
  } else if (columns > kLanes) {
    multiply_rows<kUpdate, 2>(product);
  } else {
    multiply_rows<kUpdate, 1>(product);
  }
}

}  // namespace tilewright::cpu
