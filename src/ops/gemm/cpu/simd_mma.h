// A GEMM's two inner loops. Vectors run along whichever side of b is contiguous, so the weights are
// never transposed.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/floats.h"
#include "core/host_device.h"
#include "cpu/simd/register_tile.h"
#include "cpu/simd/vector.h"
#include "ops/gemm/cpu/loops.h"

namespace tilewright::cpu {

static void add_outer_products(const Slice& a, const Slice& b, float* acc, int stride) {
  constexpr int kWidth = kPanelVectors * kLanes;
  alignas(Vector) std::array<float, std::size_t{kPanelK} * kWidth> panel;
  for (int column = 0; column < b.columns; column += kWidth) {
    const int columns = min(kWidth, b.columns - column);
    MicroGemm gemm{.scalars = a.data,
                   .scalar_row = a.stride,
                   .scalar_step = 1,
                   .vectors = b.data + column,
                   .result = acc + column,
                   .vector_step = b.stride,
                   .result_row = stride,
                   .rows = a.rows,
                   .k = b.rows};
    if (a.rows > kFewRows) {  // Packed, a panel stays in the L1 cache while all of a passes.
      for (int k = 0; k < b.rows; ++k) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const int lane = v * kLanes;
          if (lane < columns)
            store(load(gemm.vectors + (k * b.stride) + lane), &panel[(k * kWidth) + lane]);
        }
      }
      gemm.vectors = panel.data();
      gemm.vector_step = kWidth;
    } else {  // Prefetch the next slice, in case b is still where the caller keeps it.
      for (int k = b.rows; k < 2 * b.rows; ++k) {
        for (int lane = 0; lane < kWidth; lane += kMaxLanes)
          __builtin_prefetch(gemm.vectors + (k * b.stride) + lane);
      }
    }
    multiply<Update::kAdd>(gemm, columns);
  }
}

[[gnu::always_inline]] static inline Vector load(const host::BFloat16* from) {
  using Words = stdx::rebind_simd_t<std::uint32_t, Vector>;
  return std::bit_cast<Vector>(Words(&from->bits, stdx::element_aligned) << 16);
}

/// A streaming tile fetches the next tile's weights as it goes, so that memory is never idle.
template <int kRows, int kColumns, bool kStreams, class T>
[[gnu::always_inline]] static inline void add_dot_tile(const Slice& a, int first_row,
                                                       const SliceOf<T>& b, float* acc,
                                                       std::ptrdiff_t stride) {
  std::array<std::array<Vector, kColumns>, kRows> dots{};
  const float* rows = a.data + (first_row * a.stride);
#pragma GCC unroll 2
  for (std::ptrdiff_t k = 0; k < a.columns; k += kLanes) {
    for (int column = 0; column < kColumns; ++column) {
      const T* stored = b.data + (column * b.stride) + k;
      if constexpr (kStreams) __builtin_prefetch(stored + (kColumns * b.stride));
      const Vector weights = load(stored);
      for (int row = 0; row < kRows; ++row)
        dots[row][column] += weights * load(rows + (row * a.stride) + k);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column)
      acc[((first_row + row) * stride) + column] += stdx::reduce(dots[row][column]);
  }
}

template <int kColumns, bool kStreams, class T>
[[gnu::always_inline]] static inline void add_dot_rows(const Slice a, const SliceOf<T> b,
                                                       float* acc, int stride) {
  int row = 0;
  if constexpr (kRegisters >= 32) {
    for (; row + 6 <= a.rows; row += 6) add_dot_tile<6, kColumns, kStreams>(a, row, b, acc, stride);
  }
  for (; row + 3 <= a.rows; row += 3) add_dot_tile<3, kColumns, kStreams>(a, row, b, acc, stride);
  for (; row < a.rows; ++row) add_dot_tile<1, kColumns, kStreams>(a, row, b, acc, stride);
}

template <bool kStreams, class T>
static void add_dot_columns(const Slice& a, SliceOf<T> b, float* acc, int stride) {
  int column = 0;
  for (; column + kDotColumns <= b.rows; column += kDotColumns, b.data += kDotColumns * b.stride)
    add_dot_rows<kDotColumns, kStreams>(a, b, acc + column, stride);
  for (; column < b.rows; ++column, b.data += b.stride)
    add_dot_rows<1, false>(a, b, acc + column, stride);
}

static void add_dots(const Slice& a, const Slice& b, float* acc, int stride) {
  add_dot_columns<false>(a, b, acc, stride);
}

static void stream_dots(const Slice& a, const SliceOf<void>& b, DType dtype, float* acc,
                        int stride) {
  const auto stream = [&]<class T>(const T* data) {
    add_dot_columns<true, T>(
        a, {.data = data, .stride = b.stride, .rows = b.rows, .columns = b.columns}, acc, stride);
  };
  if (dtype == DType::kBFloat16) {
    stream(static_cast<const host::BFloat16*>(b.data));
  } else {
    stream(static_cast<const float*>(b.data));
  }
}

}  // namespace tilewright::cpu
