// A matrix product's two inner loops. Vectors run along whichever side of b is contiguous, so the
// weights are never transposed.
#pragma once

#include <array>
#include <cstddef>

#include "core/host_device.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/products.h"
#include "cpu/simd/vector.h"

namespace tilewright::cpu {

static void add_products(const Slice& a, const Slice& b, float* sums, int stride) {
  constexpr int kWidth = kPanelVectors * kLanes;
  alignas(Vector) std::array<float, std::size_t{kProductDepth} * kWidth> panel;
  for (int column = 0; column < b.columns; column += kWidth) {
    const int columns = min(kWidth, b.columns - column);
    Product product{.scalars = a.data,
                    .scalar_row = a.stride,
                    .scalar_step = 1,
                    .vectors = b.data + column,
                    .result = sums + column,
                    .vector_step = b.stride,
                    .result_row = stride,
                    .rows = a.rows,
                    .depth = b.rows};
    if (a.rows > kFewRows) {  // Packed, a panel stays in the L1 cache while all of a passes.
      for (int k = 0; k < b.rows; ++k) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const int lane = v * kLanes;
          if (lane < columns)
            store(load(product.vectors + (k * b.stride) + lane), &panel[(k * kWidth) + lane]);
        }
      }
      product.vectors = panel.data();
      product.vector_step = kWidth;
    }
    multiply<Update::kAdd>(product, columns);
  }
}

template <int kRows, int kColumns>
[[gnu::always_inline]] static inline void add_dot_tile(const Slice& a, int first_row,
                                                       const float* b, std::ptrdiff_t b_stride,
                                                       float* sums, std::ptrdiff_t stride) {
  std::array<std::array<Vector, kColumns>, kRows> dots{};
  const float* rows = a.data + (first_row * a.stride);
#pragma GCC unroll 2
  for (std::ptrdiff_t k = 0; k < a.columns; k += kLanes) {
    for (int column = 0; column < kColumns; ++column) {
      const Vector weights = load(b + (column * b_stride) + k);
      for (int row = 0; row < kRows; ++row)
        dots[row][column] += weights * load(rows + (row * a.stride) + k);
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column)
      sums[((first_row + row) * stride) + column] += stdx::reduce(dots[row][column]);
  }
}

template <int kColumns>
[[gnu::always_inline]] static inline void add_dot_rows(const Slice a, const float* b,
                                                       std::ptrdiff_t b_stride, float* sums,
                                                       int stride) {
  int row = 0;
  for (; row + 3 <= a.rows; row += 3) add_dot_tile<3, kColumns>(a, row, b, b_stride, sums, stride);
  for (; row < a.rows; ++row) add_dot_tile<1, kColumns>(a, row, b, b_stride, sums, stride);
}

static void add_dots(const Slice& a, const Slice& b, float* sums, int stride) {
  if (b.rows == kDotColumns) {
    add_dot_rows<kDotColumns>(a, b.data, b.stride, sums, stride);
    return;
  }
  for (int column = 0; column < b.rows; ++column)
    add_dot_rows<1>(a, b.data + (column * b.stride), b.stride, sums + column, stride);
}

}  // namespace tilewright::cpu
