// Addresses rows of a caller's tensors for the kernels, and does light arithmetic on rows of fp32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/strided.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

inline constexpr int kCacheLine = 64;

/// A workspace of one cache line more than `floats` holds them from a line's start.
inline float* aligned_floats(void* workspace, std::size_t floats) {
  std::size_t space = (floats * sizeof(float)) + kCacheLine;
  return static_cast<float*>(std::align(kCacheLine, space - kCacheLine, workspace, space));
}

/// `count` columns of a Strided or a Matrix, from the element at `offset`.
template <class Tensor>
Row row_of(const Tensor& tensor, std::int64_t offset, int count) {
  return {.data = static_cast<std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
          .dtype = tensor.dtype,
          .stride = tensor.column,
          .count = count};
}

inline void scale_by(float factor, float* values, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) values[i] *= factor;
}

inline void multiply_by(const float* factors, float* values, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) values[i] *= factors[i];
}

inline void add_multiple(float factor, const float* terms, float* sums, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) sums[i] += factor * terms[i];
}

/// Always inlined, or the compiler would drop the call as having no effect.
[[gnu::always_inline]] inline void prefetch(const Row& row) {
  if (row.stride != 1) return;
  const int bytes = row.count * size_of(row.dtype);
  for (int byte = 0; byte < bytes; byte += kCacheLine)
    __builtin_prefetch(static_cast<std::byte*>(row.data) + byte, 0, 2);
}

}  // namespace tilewright::cpu
