// Attention's two matrix products. One register tile serves both: it broadcasts scalars of one
// operand, at any strides, against vectors of the other, so neither K nor V is ever transposed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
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

template <int kKeys>
static void score_narrow(const Panel& panel, const Block& keys, int first_key, float* scores) {
  const std::ptrdiff_t stride = keys.stride;
  for (int row = 0; row < panel.rows; ++row) {
    std::array<Vector, kKeys> sums{};
    for (int d = 0; d < keys.dim; d += kLanes) {
      const Vector query = load(panel.queries + (row * stride) + d);
      for (int key = 0; key < kKeys; ++key)
        sums[key] += query * load(keys.data + ((first_key + key) * stride) + d);
    }
    for (int key = 0; key < kKeys; ++key)
      scores[((first_key + key) * kLanes) + row] = stdx::reduce(sums[key]);
  }
}

static void score(const Panel& panel, const Block& keys, float* scores) {
  if (panel.narrow) {
    for (int key = 0; key < keys.keys; ++key) store(0.0F, scores + (key * kLanes));
    int key = 0;
    for (; key + 4 <= keys.keys; key += 4) score_narrow<4>(panel, keys, key, scores);
    for (; key < keys.keys; ++key) score_narrow<1>(panel, keys, key, scores);
    return;
  }
  const auto chunk = [&](int d) {
    return Product{.scalars = keys.data + d,
                   .scalar_row = keys.stride,
                   .scalar_step = 1,
                   .vectors = panel.queries + (d * panel.width),
                   .result = scores,
                   .vector_step = panel.width,
                   .result_row = panel.width,
                   .rows = keys.keys,
                   .depth = min(panel.chunk, keys.dim - d)};
  };
  multiply<Update::kReplace>(chunk(0), panel.width);
  for (int d = panel.chunk; d < keys.dim; d += panel.chunk)
    multiply<Update::kAdd>(chunk(d), panel.width);
}

static void accumulate(const Panel& panel, const Block& values, const float* weights) {
  if (panel.narrow) {
    for (int d = 0; d < values.dim; d += kPanelVectors * kLanes) {
      multiply<Update::kRescaleRows>({.scalars = weights,
                                      .scalar_row = 1,
                                      .scalar_step = kLanes,
                                      .vectors = values.data + d,
                                      .result = panel.sums + d,
                                      .vector_step = values.stride,
                                      .result_row = values.stride,
                                      .rows = panel.rows,
                                      .depth = values.keys,
                                      .rescale = panel.rescale.data()},
                                     values.dim - d);
    }
    return;
  }
  multiply<Update::kRescaleColumns>({.scalars = values.data,
                                     .scalar_row = 1,
                                     .scalar_step = values.stride,
                                     .vectors = weights,
                                     .result = panel.sums,
                                     .vector_step = panel.width,
                                     .result_row = panel.width,
                                     .rows = values.dim,
                                     .depth = values.keys,
                                     .rescale = panel.rescale.data()},
                                    panel.width);
}

}  // namespace tilewright::cpu
