// Addresses rows of a caller's tensors for the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/attention_problem.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

inline constexpr int kCacheLine = 64;

/// `count` columns of a tensor, from the element at `offset`.
inline Row row_of(const Strided& tensor, std::int64_t offset, int count) {
  return {.data = static_cast<std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
          .dtype = tensor.dtype,
          .stride = tensor.column,
          .count = count};
}

/// Always inlined, or the compiler would drop the call as having no effect.
[[gnu::always_inline]] inline void prefetch(const Row& row) {
  if (row.stride != 1) return;
  const int bytes = row.count * size_of(row.dtype);
  for (int byte = 0; byte < bytes; byte += kCacheLine)
    __builtin_prefetch(static_cast<std::byte*>(row.data) + byte, 0, 2);
}

}  // namespace tilewright::cpu
