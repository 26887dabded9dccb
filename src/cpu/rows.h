#pragma once

#include <cstddef>
#include <cstdint>

#include "core/attention_problem.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

/// `count` columns of a tensor, from the element at `offset`.
inline Row row_of(const Strided& tensor, std::int64_t offset, int count) {
  return {.data = static_cast<std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
          .dtype = tensor.dtype,
          .stride = tensor.column,
          .count = count};
}

}  // namespace tilewright::cpu
